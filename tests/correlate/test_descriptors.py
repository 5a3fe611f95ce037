"""Names that a process opens relative to a directory, through its descriptor or a copy of it."""

from support.story import Story

DIRECTORY = 0x10000


def test_a_walk_through_copied_descriptors_is_followed_and_marked(tmp_path):
    story = Story(tmp_path)
    with story.script() as walker:
        walker.read("top", flags=DIRECTORY)
        direct = walker.read("a", dirfd=3, result=5)
        walker.read("sub", dirfd=3, flags=DIRECTORY, result=5)
        copied = walker.read("b", dirfd=6, result=5)
    events = story.events()
    assert (events[direct]["path"], events[direct].get("path_unsure")) == ("/srv/app/top/a", None)
    assert (events[copied]["path"], events[copied]["path_unsure"]) == ("/srv/app/top/sub/b", True)


def test_a_name_is_not_put_in_a_folder_on_another_device(tmp_path):
    story = Story(tmp_path)
    with story.script() as process:
        process.read("/tmp/sockets", flags=DIRECTORY)
        story.log.wait(5)
        same, other = (process.read(name, dirfd=3, result=4) for name in ("a", "heads"))
    story.log.lines = [
        line.replace("dev=08:01", "dev=00:1f") if other in line else line for line in story.log.lines
    ]
    events = story.events()
    assert events[same]["path"] == "/tmp/sockets/a"
    assert (events[other]["path"], events[other]["path_resolved"]) == ("heads", False)
