"""What the page says as real workers die, come back and freeze."""

from concurrent.futures import ThreadPoolExecutor

import dask_weights as dw
from tests.support.clusters import private_cluster, slow_link, small_steps, wait_until

# It has the page ask sooner than it would by itself.
SAYS = """([part, text]) => {
  window.asking ??= poll().finally(() => (window.asking = null));
  return document.querySelector(part)?.innerText.includes(text);
}"""


def test_the_page_and_health_follow_a_worker_through_death_restart_and_freezing(page, medium):
    def says(part, text):
        page.wait_for_function(SAYS, arg=[part, text], polling=250)

    def restart():
        return cluster.add_workers(names=[name])[0]

    with (
        private_cluster(2, dashboard=True) as cluster,
        slow_link(medium[0]) as link,
        small_steps(restart_wait=120, frozen_after=3),
        ThreadPoolExecutor(1) as thread,
    ):
        client = cluster.client
        link.configure(link_rate=1e6)
        loading = thread.submit(
            dw.load, f"{link.url}/model.zarr", client=client, pp=2, name="chat", timeout=150
        )
        [record] = wait_until(lambda: dw.telemetry_of(client=client)["loads"])
        victim, name = record["ranks"][1]["node"], record["ranks"][1]["worker"]
        cluster.kill(victim)
        port = client.sync(client.scheduler.identity)["services"]["dashboard"]
        page.goto(f"http://127.0.0.1:{port}/weights")
        says("#diagnosis", f"Rank 1 is lost: {name} ({victim}) died or left the cluster.")
        link.configure(link_rate=None)
        victim = restart()
        model = loading.result()
        says("#incidents", f"Moved to {victim}")
        says("#models", "ready")

        cluster.kill(victim)
        victim = restart()
        assert "restarted" in model.health().lost[1]
        says("#warnings", f"chat is degraded. Lost rank 1, whose worker {model.health().lost[1]}.")
        model.repair()
        says("#load header", "1 of 2 ranks")
        assert "answer" not in page.inner_text("#weights") + model.snapshot["summary"]

        cluster.process(victim).suspend()
        says("#warnings", "Lost rank 1, whose worker froze")
        assert model.health().state == "degraded"
        cluster.process(victim).resume()
        says("#models", "ready")
