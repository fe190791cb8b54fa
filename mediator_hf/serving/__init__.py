"""Serve a merged model over HTTP.

`server` starts everything. `api` reads requests and writes replies, `preparation` routes a request
and completes its settings, and one of the `engines` writes the answer's tokens. A preparer and
its engine are one `version`, which `loading` finds and `reloading` replaces.
"""
