"""`tieout console` as a user starts it, and a client that has signed in. Benchmarks use it too."""

import contextlib
import html
import os
import re
import subprocess
import sys

import httpx

from tests.support.pipeline import eventually
from tieout.stack.local import free_port


class Console:
    def __init__(self, p, arguments, env):
        self.origin = f"http://127.0.0.1:{free_port()}"
        self.url = f"{self.origin}/{p.name}"
        self.log = p.folder / f"console{self.origin.rpartition(':')[2]}.log"
        command = [sys.executable, "-m", "tieout", "console", "--listen", self.origin[7:], *arguments]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=p.folder, env=os.environ | p.env | env, stdout=log, stderr=log)
        self.http = httpx.Client(base_url=self.url, follow_redirects=True, trust_env=False, timeout=30)

    def sign_in(self, token):
        self.csrf = field(self.http.get(f"{self.origin}/login"), "csrf_token")
        answer = self.post(f"{self.origin}/login", token=token, name="ops")
        self.csrf = field(answer, "csrf_token")
        return answer

    def get(self, path, status=200, **parameters):
        answer = self.http.get(path, params=parameters or None)
        assert answer.status_code == status, words(answer)
        return answer

    def read(self, path, status=200, **parameters):
        return words(self.get(path, status, **parameters))

    def crawl(self):
        """Every page that links lead to, by its address. Each must open."""
        pages, queue = {}, [self.url + "/"]
        for address in queue:
            if address not in pages:
                pages[address] = self.get(address)
                links = re.findall(r'<a [^>]*href="(/[^"#]*)', pages[address].text)
                queue += [self.origin + html.unescape(link) for link in links]
        return pages

    def post(self, path, **form):
        """Send a form and, if that starts an action, wait for the page that follows it."""
        answer = self.http.post(path, data={"csrf_token": self.csrf} | form)
        if "/activity/" not in (address := str(answer.url)):
            return answer
        return eventually(lambda: str((page := self.http.get(address)).url) != address and page)


def field(answer, name):
    return html.unescape(re.search(f'name="{name}" value="([^"]*)"', answer.text)[1])


def words(answer):
    """The text of a page's main part."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", answer.text.split("<main", 1)[-1])).split())


@contextlib.contextmanager
def console(p, *arguments, env=None, sign_in=True):
    made = Console(p, arguments, {"TIEOUT_CONSOLE_TOKEN": ""} | (env or {}))
    try:
        eventually(lambda: made.process.poll() is not None or re.search(r"Sign in with.*\n", made.log.read_text()))
        assert made.process.poll() is None
        made.token = (env or {}).get("TIEOUT_CONSOLE_TOKEN") or re.search(r"with: (\S+)", made.log.read_text())[1]
        if sign_in:
            made.sign_in(made.token)
        yield made
    except BaseException:
        print(made.log.read_text()[-5000:])
        raise
    finally:
        made.http.close()
        made.process.terminate()
        status = made.process.wait()
    assert (status, "Traceback" in (log := made.log.read_text())) == (0, False), log
