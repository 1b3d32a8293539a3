"""A site's console on loopback, served by the real server, and people who use it over HTTP."""

import html
import re
import socket
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn
from playwright.sync_api import expect

from silotune import Hospital, load_job
from silotune.console.accounts import Accounts
from silotune.console.app import create_app
from silotune.console.store import Store
from silotune.console.trials import Trials, basis_of
from silotune.schema.site import Console
from silotune.training.architecture import Architecture
from silotune.training.weights import initial_weights
from tests import jobs
from tests.client_app.operator import Operator
from tests.deploy.cluster import until

PASSWORD = "correct horse battery"
ROLES = {"first": "decide", "second": "decide", "viewer": "view"}


class Site(Operator):
    """With an operator who sends it whatever they like."""

    def __init__(self, folder, model, **changes):
        super().__init__(folder, model, **{"policy": {"approval": None}} | changes)
        self.store = Store(self.hospital.site, folder)
        self.accounts = Accounts(self.store)

    @property
    def hospital(self):
        return Hospital(self.site)

    def ask(self, **job):
        """The digest of a job that now waits."""
        assert self.send("query", job=job, run="f" * 32).rule == "approval"
        return self.hospital.log()[0][-1].job

    def weights_of(self, job):
        file = jobs.write_remote_job(self.folder, self.model, ["north"], **job)
        return initial_weights(Architecture.of(load_job(file)), 0)

    def try_job(self, digest):
        """What the console's own process for a trial does."""
        Trials(self.store).keep(digest, basis_of(self.hospital), self.hospital.jobs(digest)[0].trial)

    def state(self, digest):
        return self.hospital.request(digest).state

    def decisions(self):
        return [(e.rule, e.signature.who, e.signature.why) for e in self.hospital.log()[0] if e.signature]

    @contextmanager
    def serving(self):
        for name, role in ROLES.items():
            if name not in self.accounts.roles():
                self.accounts.add(name, role, PASSWORD)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            self.app, self.url = create_app(self.hospital, Console(listen=address)), f"http://{address}"
            server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, ws="none"))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                until(lambda: server.started or not thread.is_alive())
                yield self
            finally:
                server.should_exit = True
                thread.join()


class Person:
    def __init__(self, url, name=None, **options):
        self.client = httpx.Client(base_url=url, headers={"Origin": url}, trust_env=False, timeout=120, **options)
        if name:
            assert self.sign_in(name).status_code == 303

    def sign_in(self, name, password=PASSWORD):
        return self.client.post("/sign-in", data={"name": name, "password": password})

    def get(self, path, **options):
        return self.client.get(path, **options)

    def text(self, path):
        response = self.get(path)
        assert response.status_code == 200, response.text
        return words(response)

    def fields(self, path):
        """The hidden fields of a page's forms."""
        return dict(re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)">', self.get(path).text))

    def post(self, path, page="/runs", headers=None, **fields):
        """As the form on `page` would."""
        return self.client.post(path, data=(self.fields(page) if page else {}) | fields, headers=headers)


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", response.text)).split())


def sign_in(page, url, name, password=PASSWORD):
    """In a browser, by keyboard alone."""
    page.goto(url)
    expect(page.get_by_label("Name")).to_be_focused()
    page.keyboard.type(name)
    page.keyboard.press("Tab")
    page.keyboard.type(password)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Sign out").wait_for()


def approve_at(officer, password):
    """Try the newest request, and approve it."""
    assert officer.sign_in("officer", password).status_code == 303
    path = until(lambda: re.search(r"/requests/\w{64}", officer.get("/").text))[0]
    officer.post(f"{path}/trial")
    until(lambda: time.sleep(1) or "Run the trial again" in officer.get(path).text)
    response = officer.post(f"{path}/approve", path, reason="To see it work")
    assert response.status_code == 303, words(response)
