mkdir -p out; wc -l SKILL.md > out/count
