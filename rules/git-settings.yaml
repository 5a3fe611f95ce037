# The settings that a command under `run` may add to a repository. None names a program or another file.
#
# A key is written in lower case. * is any subsection or any last part, and {a,b} is a choice.
schema: 1
# These take any value.
plain:
  - core.{repositoryformatversion,filemode,bare,logallrefupdates,ignorecase,symlinks,precomposeunicode}
  - core.{autocrlf,eol,safecrlf,quotepath,whitespace,abbrev,commentchar,compression,longpaths}
  - core.{sparsecheckout,sparsecheckoutcone,untrackedcache,preloadindex}
  - extensions.{objectformat,worktreeconfig,relativeworktrees}
  - user.{name,email,useconfigonly}
  - "{author,committer}.{name,email}"
  - "{commit,tag}.gpgsign"
  - commit.{verbose,cleanup}
  - init.defaultbranch
  - remote.*.{fetch,push,mirror,tagopt,prune,prunetags,promisor,partialclonefilter,skipdefaultupdate,gh-resolved}
  - branch.*.{merge,rebase,description,vscode-merge-base,gh-merge-base}
  - branch.{autosetupmerge,autosetuprebase,sort}
  - submodule.active
  - submodule.*.{active,branch,ignore,shallow}
  - pull.{rebase,ff}
  - push.{default,autosetupremote,followtags}
  - fetch.{prune,prunetags}
  - merge.{ff,log,conflictstyle,renamelimit,autostash}
  - rebase.{autosquash,autostash,updaterefs}
  - rerere.{enabled,autoupdate}
  - diff.{algorithm,renames,renamelimit,context,colormoved,mnemonicprefix,noprefix}
  - log.{date,decorate,follow,abbrevcommit}
  - status.{short,branch,showuntrackedfiles}
  - color.{ui,branch,diff,status,grep}
  - advice.*
  - gc.{auto,autodetach}
  - maintenance.auto
  - index.{sparse,version}
  - feature.manyfiles
  - receive.{denycurrentbranch,denynonfastforwards,denydeletes}
  - lfs.repositoryformatversion
# A network URL, or a path at which no hook can be planted.
urls:
  - remote.*.{url,pushurl}
  - submodule.*.url
# The name of a remote, or a URL as above.
remotes:
  - branch.*.{remote,pushremote}
  - remote.pushdefault
  - extensions.partialclone
# These take only the listed values.
choices:
  submodule.*.update: [checkout, rebase, merge, none]
  extensions.refstorage: [files, reftable]
