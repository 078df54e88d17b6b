import sys
from pathlib import Path

from moorage.cli.reference.commands import commands_page
from moorage.cli.reference.objects import objects_page

PAGES = {"commands.md": commands_page, "objects.md": objects_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(sys.argv[1], name).write_text(page())
