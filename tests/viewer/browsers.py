"""A common interface to Chromium (through Playwright) and Firefox (through Marionette), both in dark mode.

Playwright supports only its own build of Firefox, whereas every Firefox includes Marionette.
"""

import re
import shutil
import socket
import time
from contextlib import contextmanager

import pytest

CHROMIUM_PATH = shutil.which("chromium")
FIREFOX_PATH = shutil.which("firefox-esr") or shutil.which("firefox")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_FIND_ELEMENTS = """
    const visible = [...document.querySelectorAll(css)].filter((node) => node.checkVisibility());
    const elements = visible.filter((node) => (node.ariaLabel ?? node.textContent).includes(text));
"""
_RECORD_ERRORS = """
    window.errors ??= [];
    for (const name of ["error", "unhandledrejection", "securitypolicyviolation"])
      addEventListener(name, (e) => errors.push(`${name}: ${e.message ?? e.reason ?? e.blockedURI}`));
"""


class Tab:
    """A browser tab. Methods select the visible elements that match `css` and whose label contains `text`."""

    def __init__(self):
        self.errors = []

    def evaluate_all(self, css, expression="node.textContent", text=""):
        """Return the value of the JavaScript `expression` for each selected element, bound as `node`."""
        return self.run_script(
            f"{_FIND_ELEMENTS} return elements.map((node) => {expression});", css=css, text=text
        )

    def wait_for(self, css, expected=bool, expression="node.textContent", text=""):
        """Wait until the values of `expression` match `expected`, and return them.

        `expected` is a list that they must equal, a string that the first must contain, or a predicate.
        """
        deadline = time.monotonic() + 120
        while True:
            values = self.evaluate_all(css, expression, text)
            if isinstance(expected, str):
                is_satisfied = values and expected in " ".join(values[0].split())
            else:
                is_satisfied = expected(values) if callable(expected) else values == expected
            if is_satisfied:
                return values
            assert time.monotonic() < deadline, f"{css} {text} is {values}, not {expected}"
            time.sleep(0.05)

    def click(self, css, text="", index=0):
        self.wait_for("[aria-busy]", [])
        self.wait_for(css, lambda values: len(values) > index and values, text=text)
        self._click(f"{_FIND_ELEMENTS} return elements.at(index);", css=css, text=text, index=index)

    def navigate(self, action, *args):
        """Save the current page's errors, then perform `action`: goto, reload or go_back."""
        self.collect_errors()
        self._navigate(action, *args)
        self.run_script(_RECORD_ERRORS)

    def collect_errors(self):
        """Add the page's errors to `errors`, including requests for anything but the viewer's documents."""
        requested_urls = self.run_script(
            "return performance.getEntriesByType('resource').map((entry) => entry.name);"
        )
        allowed_pattern = r"data:|http://127\.0\.0\.1:\d+/(api|figures|tables)/"
        self.errors += [url for url in requested_urls if not re.match(allowed_pattern, url)]
        self.errors += self.run_script("return window.errors?.splice(0) ?? [];")


class ChromiumTab(Tab):
    def __init__(self, page):
        super().__init__()
        self.page = page
        page.on("console", lambda message: self.errors.append(message.text))
        page.on("pageerror", self.errors.append)

    def run_script(self, script, **values):
        return self.page.evaluate(f"({{{', '.join(values)}}}) => {{{script}}}", values)

    def _click(self, script, **values):
        from playwright.sync_api import Error

        # A live page can render again between the lookup and the click.
        for attempts_left in reversed(range(3)):
            handle = self.page.evaluate_handle(f"({{{', '.join(values)}}}) => {{{script}}}", values)
            try:
                handle.as_element().click()
                return
            except Error as error:
                if not attempts_left or "not attached to the DOM" not in error.message:
                    raise

    def _navigate(self, action, *args):
        getattr(self.page, action)(*args)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def resize_window(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})


class FirefoxTab(Tab):
    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    def run_script(self, script, **values):
        declarations = f"const {{{', '.join(values)}}} = arguments[0];"
        return self.driver.execute_script(declarations + script, [values], sandbox=None)

    def _click(self, script, **values):
        self.run_script(script, **values).click()

    def _navigate(self, action, *args):
        getattr(self.driver, {"goto": "navigate", "reload": "refresh"}.get(action, action))(*args)

    def press_keys(self, *keys):
        from marionette_driver.keys import Keys

        actions = self.driver.actions.sequence("key", "keyboard")
        for key in keys:
            names = (re.sub("(?<=.)([A-Z])", r"_\1", name).upper() for name in key.split("+"))
            key_codes = [key] if len(key) == 1 else [getattr(Keys, name) for name in names]
            for key_code in key_codes:
                actions.key_down(key_code)
            for key_code in reversed(key_codes):
                actions.key_up(key_code)
        actions.perform()

    def resize_window(self, width, height):
        self.driver.set_window_rect(width=width, height=height)


@contextmanager
def open_chromium(_):
    from playwright.sync_api import sync_playwright

    if not CHROMIUM_PATH:
        pytest.skip("needs chromium on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=CHROMIUM_FLAGS) as browser,
    ):
        yield ChromiumTab(browser.new_page(color_scheme="dark"))


@contextmanager
def open_firefox(temporary_directory, dark=True):
    from marionette_driver.marionette import Marionette

    if not FIREFOX_PATH:
        pytest.skip("needs firefox-esr or firefox on PATH")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    prefs = {
        "layout.css.prefers-color-scheme.content-override": int(not dark),
        "network.dns.disabled": True,
    }
    driver = Marionette(
        bin=FIREFOX_PATH,
        port=port,
        headless=True,
        prefs=prefs,
        workspace=str(temporary_directory),
        gecko_log=str(temporary_directory),
    )
    try:
        driver.start_session()
        yield FirefoxTab(driver)
    finally:
        driver.cleanup()
