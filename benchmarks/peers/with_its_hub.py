"""its-hub's own server, with self-consistency. Its log of each request is off, in its favour."""

import asyncio
import sys

import uvicorn
from assignment import MODEL, URL
from its_hub.core.gateway import ITSGateway
from its_hub.core.orchestrator import LMOrchestrator
from its_hub.integration.iaas.app import _state, app, config_service
from its_hub.integration.iaas.models import ConfigRequest

if "--unlimited" in sys.argv:  # Its limit of 32 calls, which no option lifts, passes each through a thread.
    _state.gateway = ITSGateway(orchestrator=LMOrchestrator(max_concurrency=-1))
settings = ConfigRequest(
    endpoint=URL, api_key="none", model=MODEL, alg="self-consistency", regex_patterns=[r"\\boxed\{([^}]*)\}"]
)
asyncio.run(config_service(settings))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="error")
