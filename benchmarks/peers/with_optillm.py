"""optillm's own proxy. Its log of each request is off, in its favour."""

import logging
import os
import sys

from assignment import URL
from optillm import main

os.environ["OPENAI_API_KEY"] = "none"
logging.getLogger("werkzeug").setLevel(logging.ERROR)
sys.argv[1:] = ["--host", "127.0.0.1", "--port", sys.argv[2], "--base-url", URL, "--log", "error"]
main()
