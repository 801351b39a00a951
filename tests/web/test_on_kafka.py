"""The dashboard under `audit`, with Apache Kafka, a real API server and scheduler, and Kueue."""

import re

import pytest
from playwright.sync_api import expect

from pipeline.audit import store
from tests.conftest import needing_stack
from tests.kueue.site import gpu_pool, open_site
from tests.kueue.team import Team
from tests.stack.processes import wait_for
from tests.web.running import plotted

pytestmark = pytest.mark.slow


def test_several_cluster_queues_through_a_file_roll_and_a_restart(kafka, page, tmp_path):
    pools = {name: gpu_pool(name, 4) for name in ("vision", "speech")}
    with needing_stack(), open_site(tmp_path, kafka, pools, sink_flags=("--file-size", "16Ki")) as site:
        vision, speech = Team(site, "vision", "check"), Team(site, "speech", "check")
        vision.set_up(8), speech.set_up(4)
        vision.submit("train", 2), speech.submit("first", 1)
        vision.until_running("train", 2), speech.until_running("first", 1)
        speech.submit("second", 1)

        page.goto(f"http://{site.dashboard}/")
        page.get_by_role("link", name="lab", exact=True).first.click()
        queues = [
            re.compile(r"speech/speech\s*speech\s*1\s*1\s*1 waiting for quota"),
            re.compile(r"vision/vision\s*vision\s*1\s*0"),
        ]
        expect(page.locator("#queues tbody tr")).to_contain_text(queues)
        expect(page.locator("#waiting")).to_contain_text("held by job/speech/first")
        cluster_page = page.url
        page.locator("#table-decisions tr", has_text="vision").filter(has_text="applied").get_by_role(
            "link"
        ).first.click()
        link, files = page.url, len(store.list_files(tmp_path / "audit"))

        for number in range(12):
            vision.submit(f"later-{number}", 1)
        wait_for(lambda: len(store.list_files(tmp_path / "audit")) > files, "the file to roll")
        assert site.roles["audit"].terminate() == 0
        expect(page.locator("#link")).to_have_text("not updating")
        site.roles["audit"].start()
        expect(page.locator("#link")).to_have_text("live")
        page.goto(link)
        for words in ("raised vision", "nvidia.com/gpu=4", "speech"):
            expect(page.locator("main")).to_contain_text(words)
        page.goto(cluster_page)
        expect(page.locator("#facts")).to_contain_text("13 jobs queued")
        assert 2 in plotted(page, "Pool vision")["decisions"]["y"]
        page.get_by_label("Search the fleet").fill("second")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="job/speech/second").click()
        expect(page.locator("main")).to_contain_text("quota is 4 nvidia.com/gpu short")
