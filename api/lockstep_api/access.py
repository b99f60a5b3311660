"""Who may call."""

from ipaddress import ip_address
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from lockstep_api.context import Context
from lockstep_store import tokens
from lockstep_store.database import Store

_bearer = HTTPBearer(auto_error=False, description="From `lockstep token create NAME`.")


def needs_tokens(store: Store, address: str) -> bool:
    """Only an embedded server that is bound to loopback goes without."""
    return not (store.embedded and _is_loopback(address))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def caller(
    request: Request,
    service: Context,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
) -> str | None:
    """The name of the caller's token. None on a server that needs none."""
    if not service.require_token:
        _refuse_other_sites(request)
        return None
    if credentials and (name := tokens.holder(service.store, credentials.credentials)):
        return name
    detail = "this server knows no such token" if credentials else "this server needs a bearer token"
    advice = "its operator makes one with `lockstep token create NAME`, and the CLI reads it from LOCKSTEP_TOKEN"
    raise HTTPException(401, f"{detail}; {advice}", headers={"WWW-Authenticate": "Bearer"})


def _refuse_other_sites(request: Request) -> None:
    """Any page in the user's browser can post a form to loopback, or point a name of its own there."""
    host = request.headers.get("host", "")
    name = host.rpartition(":")[0] if host.rpartition(":")[2].isdigit() else host
    if not _is_loopback(name) or request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(
            403, "a server without tokens answers only its own pages and programs, at a loopback address"
        )


Caller = Annotated[str | None, Depends(caller)]
