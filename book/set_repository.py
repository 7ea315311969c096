"""`make repository URL=...`: write the book's git address into _config.yml and every notebook's set-up cell.

It needs only the standard library, so it runs before anything is installed.
"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# No quotes or spaces, since it goes into Python and YAML, and no "@", which would publish a password.
ADDRESS = re.compile(r"(https://[\w.-]+(:\d+)?(/[\w.~%+-]+)+|file://(/[\w.~%+-]+)+)", re.ASCII)
MAX_LENGTH = 95  # what fits on its line in the set-up cell


def checked(address: str) -> str:
    """The address without a final slash, if pip can install from it and the site can link to it."""
    address = address.strip().rstrip("/")
    if len(address) > MAX_LENGTH:
        raise ValueError(f"the address has {len(address)} characters, and the limit is {MAX_LENGTH}")
    if not ADDRESS.fullmatch(address):
        raise ValueError(
            "give the address as URL=https://HOST/OWNER/NAME or URL=file:///FOLDER, with no user name, "
            "password, query or spaces"
        )
    if address.startswith("https://github.com/") and address.count("/") != 4:
        raise ValueError("a GitHub address is https://github.com/OWNER/NAME, with nothing after the name")
    return address


def with_address(text: str, before: str, address: str) -> str:
    """Replace the quoted string on the one line that starts with `before`."""
    text, count = re.subn(rf'^{before}".*"$', f'{before}"{address}"', text, flags=re.MULTILINE)
    if count != 1:
        raise ValueError(f'expected one line of the form {before.strip()} "...", but found {count}')
    return text


def rewritten(path: Path, address: str) -> str:
    """The new text of the configuration or of a notebook, which keeps Jupyter's own formatting."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".yml":
            return with_address(text, "  url: ", address)
        notebook = json.loads(text)
        cell = notebook["cells"][0]
        cell["source"] = with_address("".join(cell["source"]), "REPOSITORY = ", address).splitlines(True)
        return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"
    except (ValueError, LookupError) as error:
        raise ValueError(f"cannot set the address in {path.name}: {error}") from error


def main(address: str) -> None:
    paths = [ROOT / "_config.yml", *sorted(ROOT.glob("notebooks/*.ipynb"))]
    paths += sorted(ROOT.glob("notebooks/labs/*.ipynb"))
    try:
        address = checked(address)
        texts = [rewritten(path, address) for path in paths]
    except ValueError as error:
        sys.exit(f"Nothing was changed: {error}.")
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="utf-8", newline="\n")
    print(f"Wrote {address} into _config.yml and {len(paths) - 1} notebooks. Commit and push them.")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
