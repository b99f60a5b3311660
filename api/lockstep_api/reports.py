"""Routes: a run for CI."""

from fastapi import APIRouter

router = APIRouter(tags=["reports"])
