"""Prefect's dashboard, in Chromium."""

import asyncio
import json
import re
from functools import partial

import pytest

import weightprint
from tests.support.browser import browser_page, needs_chromium
from tests.support.models import llama, save, tuned
from weightprint.blocks import WeightprintStore
from weightprint.flows import index_model
from weightprint.settings import Settings

pytestmark = [pytest.mark.server, needs_chromium]


def test_the_run_form_with_force_reindexes_a_model(service, tmp_path):
    folder = save(tmp_path / "from-the-form", llama(21))
    (before,) = weightprint.index(folder, settings=Settings(home=service.home)).models
    deployment = service.deployment("index-model/default")

    with browser_page() as (page, _):
        page.goto(f"{service.dashboard}/v2/deployments/deployment/{deployment['id']}/run")
        page.get_by_role("textbox", name="model", exact=True).fill(f"{folder}\n")
        page.get_by_role("switch", name="force (Optional)").click()
        assert 'Property is type "None"' not in page.locator("form").inner_text()
        with page.expect_response("**/create_flow_run") as submitted:
            page.get_by_role("button", name="Submit").click()
        assert submitted.value.ok

    service.completed(lambda: service.runs_of(f"{folder}\n") or service.runs_of(folder))
    (event,) = service.events("weightprint.model.indexed", before.name)
    assert event["payload"]["bytes_read"] == before.bytes_read > 0


def test_a_runs_artifact_draws_the_family_and_the_heat_map(api, tmp_path):
    weightprint.index(save(tmp_path / "base", llama()))
    folder, name = save(tmp_path / "tuned", tuned(llama())), '"tuned" <i>|</i>'
    asyncio.run(index_model(str(folder), name=name))
    artifact = api.artifact(api.runs_of(folder)[0], "markdown")

    with browser_page() as (page, errors):
        page.goto(f"{api.dashboard}/v2/artifacts/artifact/{artifact['id']}")
        nodes = page.locator("svg.flowchart .node")
        nodes.first.wait_for()
        assert sorted(nodes.all_text_contents()) == [name, "base"]
        picture = page.get_by_role("img", name="Heat map")
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100

    # Prefect has no icon at the address where browsers look for one.
    assert [error for error in errors if "favicon" not in error] == []


def shelf(folder):
    """24 models: a run of six checkpoints, three more families, two loners and a false claim."""
    small = partial(llama, layers=1, vocabulary=96, neurons=96)
    yield save(folder / "base", weights := small(), card="---\nlicense: mit\n---\n")
    for step in range(60, 361, 60):
        checkpoint = save(folder / f"run/checkpoint-{step}", weights := tuned(weights, 0.1, step))
        (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        yield checkpoint
    for seed, family in enumerate(["coder", "vision", "speech"], 1):
        yield save(folder / family, small(seed))
        for child in range(4):
            yield save(folder / f"{family}-v{child}", tuned(small(seed), 0.1, child))
    yield save(folder / "loner", small(8))
    yield save(folder / "vendor", small(9), card="---\nbase_model: base\n---\n")


def smallest_text(graph):
    """In pixels on the screen: the dashboard shrinks a wide graph to fit its column."""
    return graph.evaluate(
        "svg => parseFloat(getComputedStyle(svg).fontSize) * svg.getScreenCTM().a"
    )


def test_a_run_leads_to_the_catalogue_of_24_models(api, tmp_path):
    folders = list(shelf(tmp_path))
    weightprint.index(*folders)
    asyncio.run(index_model(str(last := folders[6])))
    report = api.artifact(api.runs_of(last)[0], "markdown")
    checkpoints = [folder.name for folder in folders[1:7]]

    with browser_page(viewport={"width": 1280, "height": 2400}) as (page, errors):
        page.goto(f"{api.dashboard}/v2/artifacts/artifact/{report['id']}")
        graphs = page.locator("svg.flowchart")
        graphs.locator(".node").first.wait_for()
        page.screenshot(path=tmp_path / "run.png")
        tops = {n.text_content(): n.bounding_box()["y"] for n in graphs.locator(".node").all()}
        assert sorted(checkpoints, key=tops.get) == checkpoints
        assert smallest_text(graphs) >= 11

        page.goto(page.get_by_role("link", name="the catalogue").evaluate("link => link.href"))
        graphs.nth(3).locator(".node").first.wait_for()
        page.screenshot(path=tmp_path / "catalogue.png")
        claim, *listed = page.locator("table td:first-child").all_text_contents()
        assert (claim, page.locator("table td").nth(2).text_content()) == ("vendor", "contradicted")
        names = list(dict.fromkeys(cell.partition(" (step")[0] for cell in listed))
        assert set(names) == {folder.name for folder in folders}
        assert [name for name in names if name in checkpoints] == checkpoints
        assert "6 checkpoints, steps 60 to 360" in graphs.first.text_content()
        assert min(map(smallest_text, graphs.all())) >= 11

    # Prefect's page also asks, in vain, for the run of an artifact that belongs to none.
    assert [error for error in errors if not re.search("favicon|422.*_runs/filter", error)] == []


def test_a_blocks_form_has_input_boxes(api, tmp_path):
    with browser_page() as (page, _):
        page.goto(f"{api.dashboard}/v2/blocks/catalog/weightprint-store/create")
        page.get_by_role("textbox", name="Name", exact=True).fill("typed")
        page.get_by_role("textbox", name="Home").fill(f"{tmp_path}\n")
        page.get_by_label("Files URL").fill("memory://typed ")
        assert 'Property is type "None"' not in page.locator("form").inner_text()
        with page.expect_response("**/block_documents/") as saved:
            page.get_by_role("button", name="Save").click()
        assert saved.value.ok

    settings = WeightprintStore.load("typed").open().settings
    assert (settings.home, settings.files_url.get_secret_value()) == (tmp_path, "memory://typed")
