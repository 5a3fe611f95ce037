"""Writes a skill's folder."""


def skill(root, name="tidy", front=None, files=None):
    front = f"name: {name}\ndescription: Tidies. 👩‍💻\n" if front is None else front
    for path, text in ({"SKILL.md": f"---\n{front}---\nBody\n"} | (files or {})).items():
        (root / name / path).parent.mkdir(parents=True, exist_ok=True)
        (root / name / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root / name
