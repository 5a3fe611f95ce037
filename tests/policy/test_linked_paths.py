"""The quick check for links agrees with resolving each path in full."""

from itertools import product

from fencekernel.policy.path_patterns import LinkedPaths, links_on_the_way


def test_it_finds_the_paths_that_have_a_link_on_the_way(tmp_path):
    (tmp_path / "folder/folder").mkdir(parents=True)
    for folder in (tmp_path, tmp_path / "folder"):
        (folder / "file").touch()
        (folder / "link").symlink_to("folder")
        (folder / "dangling").symlink_to("missing")
    names = ("folder", "file", "link", "dangling", "missing")
    paths = [str(tmp_path.joinpath(*each)) for depth in (3, 1, 2) for each in product(names, repeat=depth)]
    linked = LinkedPaths()
    assert [path for path in paths if path in linked] == list(filter(links_on_the_way, paths))
    assert (f"{tmp_path}/folder/link/missing" in linked, "/" in linked) == (True, False)
