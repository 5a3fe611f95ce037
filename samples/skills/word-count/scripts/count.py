from pathlib import Path

words = (Path(__file__).parents[1] / "SKILL.md").read_text().split()
Path("out").mkdir(exist_ok=True)
Path("out/count.txt").write_text(f"{len(words)}\n")
