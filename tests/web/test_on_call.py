"""What a person on call does with the dashboard."""

import re
import time

import pytest
from playwright.sync_api import expect

from pipeline.audit import store
from pipeline.sim.manifests import pod_spec
from tests.conftest import fleetscale, json_lines
from tests.stack.processes import wait_for
from tests.web.running import ARN, plotted

MARKUP = '"><img src=x onerror=window.hacked=1><a href=x>&<script>window.hacked=1<\\script>'
TYPO = {"nodeSelector": {"pool": "genral"}}


def test_the_cluster_with_an_unfixable_pod_stands_out_and_links_to_the_cause(running, page):
    running.dry.add("report", kind="Job", **TYPO)
    running.start()
    page.goto(running.url())
    expect(page.locator("#clusters tbody tr").first).to_contain_text(re.compile(r"dry\s*1 problem"))
    page.get_by_role("link", name="dry: no new node can help 1 pod of job/shop/report").click()
    why, advice = (page.locator("dt", has_text=text).locator("+ dd") for text in ("Why", "What would help"))
    expect(why).to_contain_text("did you mean general?")
    expect(advice).not_to_contain_text("did you mean")


def test_a_job_is_found_from_any_page_and_a_long_list_goes_on(running, page):
    for number in range(230):
        running.dry.add(f"job-{number:03}", cpu=f"{9000 + number}m", kind="Job")
    running.live.add("checkout")
    running.start()
    page.goto(running.url("/cluster", name="dry"))
    for _ in range(4):
        page.locator("#pager-waiting").get_by_role("link", name="Next").click()
    expect(page.locator("#waiting tbody tr")).to_have_count(30)
    for words, found in (
        ("job-229", "job/shop/job-229"),
        ("CHECKOUT-1", "deployment/shop/checkout"),
        ("general-1", "general-1"),
    ):
        page.goto(running.url("/money"))
        page.get_by_label("Search the fleet").fill(words)
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr").first).to_contain_text(found)
    page.get_by_label("Words").fill("shop")
    page.get_by_label("Kind").select_option("namespace")
    page.get_by_role("button", name="Search").click()
    expect(page).to_have_url(re.compile("q=shop&kind=namespace"))
    page.get_by_role("link", name="shop", exact=True).first.click()
    expect(page.locator("tbody tr")).to_contain_text(["deployment/shop/checkout"])
    page.goto(running.url("/search", team="checkout"))
    expect(page.locator("tbody tr")).to_have_count(1)


def test_a_cluster_that_was_never_reached_is_listed_with_the_error(running, page):
    running.add_unreachable("lost")
    running.start()
    page.goto(running.url())
    expect(page.locator(".concerns li").first).to_contain_text(re.compile(r"lost.*Connection refused", re.DOTALL))
    expect(page.locator(".figures")).to_contain_text("1 without fresh data")
    assert "Connection refused" in running.command("status")


def test_old_data_is_marked_old_and_its_counts_outlast_a_restart(running, page):
    running.dry.add("report", 2, **TYPO)
    running.start()
    page.goto(running.url("/cluster", name="dry"))
    expect(page.locator("#facts")).to_contain_text("2 pods pending")
    running.dry.go_down()
    expect(page.locator("#stale")).to_contain_text(re.compile(r"What follows is ([3-9]|\d\d)s old"), timeout=90_000)
    running.restart()
    page.goto(running.url())
    expect(page.locator(".figures")).to_contain_text("2 pods pending")
    expect(page.locator("tr.old")).to_contain_text("dry")


def test_updates_go_on_under_a_selection_and_the_focus_and_a_dead_server_shows(running, page):
    running.dry.add("report", **TYPO)
    running.start()
    page.goto(running.url("/cluster", name="dry"))
    link = page.get_by_role("link", name="deployment/shop/report")
    link.focus()
    page.locator("#waiting td.wide").last.select_text()
    page.keyboard.press("Shift")
    selected = page.evaluate("getSelection().toString()")
    running.dry.add("newcomer", cpu="99")
    expect(page.locator("#waiting")).to_contain_text("newcomer")
    assert page.evaluate("getSelection().toString()") == selected != ""
    link.focus()
    running.dry.add("latecomer", cpu="98")
    expect(page.locator("#waiting")).to_contain_text("latecomer")
    expect(link).to_be_focused()
    running.process.kill()
    expect(page.locator("#link")).to_have_text("not updating")
    expect(page.get_by_role("alert")).to_contain_text("the server does not answer")


def test_two_selectors_give_two_causes_and_an_open_row_and_a_scrolled_table_stay(running, page):
    for pool in ("genral", "other"):
        running.dry.add("mixed", kind="Job", nodeSelector={"pool": pool})
    running.start()
    page.set_viewport_size({"width": 660, "height": 900})
    page.goto(running.url("/cluster", name="dry"))
    expect(page.locator("#waiting summary")).to_contain_text(["pool=genral", "pool=other"])
    assert len(json_lines(running.command("explain", "job/mixed", "-o", "json"))[0]["items"]) == 2
    page.locator("#waiting summary").last.click()
    table = page.locator("#table-waiting")
    assert table.evaluate("table => (table.scrollLeft = 60, table.scrollLeft)") == 60
    running.dry.add("ahead", 5, cpu="99")
    expect(page.locator("#waiting tbody tr").first).to_contain_text("ahead")
    expect(page.locator("details[open]")).to_contain_text("pool=other")
    assert table.evaluate("table => table.scrollLeft") == 60


def test_charts_and_a_decisions_link_outlast_a_file_roll_and_a_restart(running, page):
    running.start("--file-size", "4Ki")
    time.sleep(3)
    running.live.add("web", 3)
    page.goto(running.url("/cluster", name=ARN))
    page.locator("#table-decisions tr", has_text="applied").get_by_role("link").first.click()
    link, files = page.url, len(store.list_files(running.folder / "fleetscale-data"))
    running.live.add("more", 9, cpu="99")
    wait_for(lambda: len(store.list_files(running.folder / "fleetscale-data")) > files, "the file to roll")
    running.restart()
    page.goto(link)
    for words in ("raised general", "max=3", "cpu=4", "node general-1", "Why not another pool", "gpu"):
        expect(page.locator("main")).to_contain_text(words)
    page.goto(running.url("/cluster", name=ARN))
    expect(page.locator("#table-decisions")).to_contain_text("applied")
    assert "steady" not in page.locator("#table-decisions").inner_text()
    wait_for(lambda: {1, 3} <= set(plotted(page, "Pool general")["nodes"]["y"]), "the sizes before and after")
    assert link.endswith(
        tuple(
            own.replace(":", "%3A").replace("/", "%2F")
            for own in plotted(page, "Pool general")["decisions"]["customdata"]
        )
    )


def test_advice_is_told_apart_from_action_and_a_pause_says_who_and_until_when(running, page):
    running.dry.add("web", 3)
    running.start()
    fleetscale("pause", "--by", "robin", "--for", "2h", "--data", running.folder / "fleetscale-data")
    wait_for(
        lambda: re.search(
            r"general is paused by robin until 20\d\d-\S+ \d\d:\d\d UTC", " ".join(running.command("status").split())
        )
    )
    wait_for(lambda: " paused " in running.command("status").partition("\narn")[2].partition("\ndry")[0])
    running.live.add("web", 2)
    page.goto(running.url())
    expect(page.locator("#attention")).to_contain_text("paused by robin until")
    expect(page.locator("#advice tbody tr")).to_contain_text(
        [re.compile(r"dry run\s*1 → 3"), re.compile(r"paused\s*1 → 2")]
    )
    expect(page.locator("#actions")).to_contain_text("No live pool is being resized")
    for cluster, why in (("dry", "the pool was in dry run"), (ARN, "the pool was paused")):
        page.goto(running.url("/history", cluster=cluster))
        page.locator("tbody tr", has_text="advice").get_by_role("link").first.click()
        expect(page.locator("#outcome")).to_contain_text(f"This was advice, and was not applied: {why}")


@pytest.mark.parametrize(
    "path", ["/nothing/here", "/cluster?name=gone", "/decision?id=old", "/money?range=1y", "/?page=²"]
)
def test_a_wrong_link_gets_a_page_with_a_way_back(running, page, path):
    running.start()
    assert page.goto(running.url(path)).status in (400, 404)
    page.get_by_role("link", name="Go to the front page").click()
    expect(page.locator("h1")).to_contain_text("What needs you")


def test_every_page_fits_a_phone_shows_markup_as_text_and_asks_no_other_host(running, page):
    running.live.add("web", 5, nodeSelector={"x": MARKUP})
    running.live.add("api", 5)
    running.config["clusters"][ARN]["pools"][MARKUP] = {"min": 1, "template": {"allocatable": {"cpu": "1"}}}
    running.start()
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(running.url("/history"))
    decision = page.locator("a[href^=decision]").first.get_attribute("href")
    for url, words in (
        (running.url(), MARKUP),
        (running.url("/cluster", name=ARN), MARKUP),
        (running.url("/subject", cluster=ARN, subject="deployment/shop/web"), MARKUP),
        (running.url("/search", q="web"), MARKUP),
        (running.url("/search", q=MARKUP), "Nothing matches"),
        (running.url("/money", per="pool"), MARKUP),
        (running.url("/history", cluster=ARN), MARKUP),
        (running.url(f"/{decision}"), "Template from"),
    ):
        page.goto(url)
        expect(page.locator("main")).to_contain_text(words)
        assert page.locator("html, .scroll").evaluate_all(
            "all => all.every(own => own.scrollWidth <= own.clientWidth)"
        ), url
        assert (page.evaluate("window.hacked"), page.locator("img, a[href=x]").count()) == (None, 0)
    assert all(address.startswith(running.url()) for address in requested)


def test_a_token_may_have_any_letters_and_its_file_takes_effect_at_once(running, browser):
    (token := running.folder / "token").write_text("sésame-ключ\n")
    running.start("--token-file", token)
    wait_for(lambda: "dry" in running.command("status", "--token-file", token))
    page = browser.new_page(http_credentials={"username": "anyone", "password": "sésame-ключ"})
    assert page.goto(running.url()).status == 200
    token.write_text("another")
    expect(page.get_by_role("alert")).to_contain_text("the server answers 401", timeout=30_000)
    assert "dry" in running.command("status", env={"FLEETSCALE_TOKEN": "another"})
    token.unlink()
    assert running.get("/").status == 503
    page.close()


def test_pending_pods_and_queued_jobs_are_counted_alike_everywhere(running, page):
    running.dry.submit_job("research", "train", 20, pod_spec({"nvidia.com/gpu": "1"}))
    running.dry.add("report", **TYPO)
    running.start()
    page.goto(running.url())
    expect(page.locator(".figures")).to_contain_text(re.compile(r"1\s+pod pending\s+1\s+job queued"))
    page.goto(running.url("/cluster", name="dry"))
    expect(page.locator("#facts")).to_contain_text("1 pod pending, 1 job queued")
    header, *rows = map(str.split, running.command("status").splitlines())
    (row,) = (dict(zip(header, own, strict=True)) for own in rows if own[0] == "dry")
    assert (row["PENDING"], row["QUEUED"]) == ("1", "1")
