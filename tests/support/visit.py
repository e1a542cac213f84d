"""A browser on one view of the page, with what the page's tests do there."""

import csv
import io
import json
import os
import re
import subprocess
import sys

import numpy as np
from PIL import Image
from playwright.sync_api import expect

AWKWARD_TEXT = '<img src=x onerror=alert(1)> it\'s "$(touch ran)" `touch ran` \\n %s {0} é猫🙂'
_READ_AFTER_WRITES = """() => new Promise((resolve) => {
  indexedDB.open("vischat").onsuccess = ({ target: { result: database } }) => {
    database.transaction("records").objectStore("records").count().onsuccess = resolve;
    database.close();
  };
})"""


def write_pictures(folder, names, side=24):
    """Different noise under each name, in the format that the name asks for."""
    paths = [folder / name for name in names]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
        Image.fromarray(pixels).save(path)
    return paths


class Visit:
    def __init__(self, page, url, view):
        self.page, self.url = page, url
        self.view = page.locator("[data-view]:not([hidden])")
        self.posted = []
        # The browser logs each refused request as an error. A test lists those that it causes,
        # by status or by the name of the network error.
        self.expected_statuses = set()
        self._errors = []
        page.on("console", lambda line: line.type == "error" and self._errors.append(line.text))
        page.on("pageerror", lambda error: self._errors.append(str(error)))
        page.on("request", self._note_request)
        page.goto(f"{url}/#{view}")
        expect(self.view).to_be_visible()

    @property
    def problems(self):
        refusals = [s if isinstance(s, str) else f"status of {s} " for s in self.expected_statuses]
        return [text for text in self._errors if not any(one in text for one in refusals)]

    def _note_request(self, request):
        if not request.url.removeprefix("blob:").startswith((f"{self.url}/", "data:")):
            self._errors.append(f"a request left the server: {request.url}")
        elif request.method == "POST":
            self.posted.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def choose(self, button, paths):
        with self.page.expect_file_chooser() as chooser:
            self.button(button).click()
        chooser.value.set_files(paths)

    def drop(self, paths):
        """As from a file manager, so that a folder arrives as a folder."""
        session = self.page.context.new_cdp_session(self.page)
        data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
        for step in ("dragEnter", "dragOver", "drop"):
            session.send(
                "Input.dispatchDragEvent", {"type": step, "x": 700, "y": 300, "data": data}
            )

    def run(self, button, outcome):
        self.button(button).click()
        expect(self.view.locator(".status")).to_have_text(re.compile(f"Done in .* · {outcome}"))

    def hang(self, route):
        """From now on the server never answers this route."""
        self.page.route(f"**/{route}", lambda _: None)

    def reload(self):
        """After the page's writes have reached the browser's store."""
        self.page.evaluate(_READ_AFTER_WRITES)
        self.page.reload()

    def download(self, button):
        with self.page.expect_download() as download:
            self.button(button).click()
        return download.value.path()

    def saved_json(self):
        return json.loads(self.download("Save JSON").read_bytes())

    def saved_csv(self):
        text = self.download("Save CSV").read_bytes().decode("utf-8-sig")
        return list(csv.DictReader(io.StringIO(text, newline="")))

    def run_snippets(self, folder, **environment):
        """What the Python and the curl snippet print, when run in `folder`."""
        self.button("Code").click()
        printed = []
        for language, program in (("Python", sys.executable), ("curl", "sh")):
            self.button(language).click()
            script = self.download("Save")
            assert not any(secret in script.read_text() for secret in environment.values())
            done = subprocess.run(
                [program, script],
                cwd=folder,
                env={**os.environ, "no_proxy": "127.0.0.1", **environment},
                capture_output=True,
                check=True,
            )
            assert done.stderr == b""
            printed.append(done.stdout.decode())
        self.button("Close").click()
        assert not (folder / "ran").exists()
        return printed


def send(chat, text, tokens=6):
    if not chat.page.get_by_label("Token limit").is_visible():
        chat.button("Settings").click()
    chat.page.get_by_label("Token limit").fill(str(tokens))
    chat.view.get_by_label("Message").fill(text)
    chat.page.keyboard.press("Enter")


def stream_of(*deltas):
    chunks = [json.dumps({"choices": [{"delta": delta}]}) for delta in deltas]
    return "".join(f"data: {chunk}\n\n" for chunk in chunks)


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]
