"""Enough of the Hub's HTTP API, on this machine, for the real client to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_loopback"


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # repository -> {commit: {file: content}}
        self.private = set()
        self.branches = {}  # (repository, branch) -> commit
        self.refuses_commits = False
        self.is_cut_off = False  # it drops every connection, as if there were no network
        self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def files(self, repo, branch="main"):
        return self.commits[repo].get(self.branches.get((repo, branch)), {})


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        self.server.requests += 1
        if not self.server.is_cut_off:
            super().handle()

    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def signed_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_POST(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.signed_in:
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'me'}/{request['name']}"
            if repo not in hub.commits and (request.get("private") or request.get("visibility") == "private"):
                hub.private.add(repo)
            hub.commits.setdefault(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"})

        repo, action, branch = re.fullmatch(r"/api/models/(.+)/(preupload|commit|branch)/(.+)", path).groups()
        if action == "branch":
            hub.branches.setdefault((repo, branch), hub.branches.get((repo, "main")))
            return self.reply({})
        if branch != "main" and (repo, branch) not in hub.branches:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if hub.refuses_commits:
            return self.reply({"error": "Storage limit reached"}, 403)
        lines = [json.loads(line) for line in body.splitlines()]
        entries = [line["value"] for line in lines if line["key"] == "file"]
        commit = hashlib.sha1(body).hexdigest()
        deleted = [line["value"]["path"] for line in lines if line["key"] == "deletedFile"]
        kept = {name: content for name, content in hub.files(repo, branch).items() if name not in deleted}
        hub.commits[repo][commit] = kept | {file["path"]: base64.b64decode(file["content"]) for file in entries}
        hub.branches[repo, branch] = commit
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        download = re.fullmatch(r"/(.+?/.+?)/resolve/(.+?)/(.+)", path)
        repo = download[1] if download else "/".join(path.split("/")[3:5])
        if repo not in hub.commits or (repo in hub.private and not self.signed_in):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if "/tree/" in path:
            return self.reply([])
        if not download:
            revision = path.partition("/revision/")[2] or "main"
            latest = hub.branches.get((repo, revision), revision if revision in hub.commits[repo] else None)
            return self.reply(
                {
                    "id": repo,
                    "sha": latest,
                    "private": repo in hub.private,
                    "siblings": [{"rfilename": name} for name in hub.files(repo)],
                }
            )
        commit = hub.branches.get((repo, download[2]), download[2]) or "0" * 40
        content = hub.commits[repo].get(commit, {}).get(download[3])
        if content is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET
