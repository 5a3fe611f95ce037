"""`fencekernel check`: validates a manifest."""

import click

from fencekernel.api import compile_manifest
from fencekernel.cli.options import manifest_options, name_option
from fencekernel.cli.output import exit_with, warn
from fencekernel.policy.options import ManifestOptions
from fencekernel.sandbox import host
from fencekernel.text.display import plural, printable
from fencekernel.text.masking import mask


@click.command()
@click.argument("path", metavar="MANIFEST")
@manifest_options
@name_option
@click.option("--strict", is_flag=True, help="Exit 1 if a grant is over-broad.")
def check(path: str, options: ManifestOptions, name: str | None, strict: bool) -> None:
    """Validate a manifest, flag over-broad grants, and check its profile with apparmor_parser.

    Nothing is loaded.

    \b
    Example:
      fencekernel check samples/manifest.yaml
    """
    policy = compile_manifest(path, **options._asdict())
    profile, broad = policy.to_apparmor(name), 0
    for diagnostic in policy.diagnostics:
        if diagnostic.code == "over-broad":
            broad += 1
            print(printable(mask(f"over-broad: {diagnostic}")))
        else:
            warn(diagnostic)
    added = [
        (entry, origin.name) for entry, origin in policy.resolved.domains or () if origin.kind == "runtime"
    ]
    for runtime in dict.fromkeys(name for _, name in added):
        domains = ", ".join(str(domain.host) for domain, name in added if name == runtime)
        print(f"the runtime {runtime} adds the domains {domains}")
    parser = "apparmor_parser is not installed, so the profile was not checked"
    if host.find_tool("apparmor_parser"):
        host.check_profile(profile)
        parser = "apparmor_parser accepts its profile"
    print(printable(f"{path} is valid, with {plural(broad, 'over-broad grant')}; {parser}"))
    exit_with(strict and broad > 0)
