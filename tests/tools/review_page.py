"""The page of a prepared corpus, as a person uses it from the keyboard."""

import time

ENTER, ESCAPE, DOWN, UP, HOME, END, BACKSPACE = "\ue007\ue00c\ue015\ue013\ue011\ue010\ue003"


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Page:
    def __init__(self, browser, out, downloads):
        self.browser, self.downloads = browser, downloads
        self.command("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(downloads))
        browser.get((out / "report.html").as_uri())

    def command(self, name, **parameters):
        return self.browser.execute_cdp_cmd(name, parameters)

    def value(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(*keys).perform()

    def go_to(self, text):
        self.press(HOME, DOWN * self.texts.index(text))

    def retype(self, text):
        """Replace the current clip's text, and stay in its box."""
        self.press(
            "e", BACKSPACE * len(self.value("document.querySelector('.current textarea').value")), text
        )

    def shows(self, name):
        """The text of an element, or nothing if it is hidden."""
        return self.browser.find_element("id", name).text

    @property
    def texts(self):
        return self.value("[...document.querySelectorAll('li textarea')].map((box) => box.value)")

    @property
    def states(self):
        return self.value("[...document.querySelectorAll('li .state')].map((each) => each.textContent)")

    def save(self):
        """Return the file that the page has named, under a name that no later save takes."""
        self.press("s")
        path = self.downloads / self.shows("flag").rpartition("/")[2]
        until(lambda: path.exists() and path.stat().st_size and not list(path.parent.glob("*.crdownload")))
        return path.rename(path.with_stem(f"{path.stem} ({len(list(path.parent.iterdir()))})"))
