"""The worst case per image over a run's own search, its restarts and the replay of a baseline.

The store keeps the search's own results, so they can be continued. The published rows are derived from them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from fissure.engine.job.replay import Replay
from fissure.engine.results.database import wrap_write_errors
from fissure.engine.results.result import ERROR, FOOLED, HELD, MISCLASSIFIED, REPLAY, UNFINISHED, Result
from fissure.engine.results.run import Run
from fissure.engine.results.store import RunStore, get_adversarial_path

RESTARTS = "restarts"
"""A key of `other_queries`: the queries of restarts on images that an earlier search had already fooled."""
REPLAY_SUPERSEDED = "replay_superseded"
"""A key of `other_queries`: the failed searches on images that a replay fooled."""
_HAS_COPIES = "has_copies"


class WorstCase:
    def __init__(
        self, search_rows: Mapping[int, Result], restart_runs: Sequence[Run], restart_count: int,
        replay: Replay | None,
    ) -> None:  # fmt: skip
        """`restart_runs` holds one run per started restart, at most `restart_count - 1`."""
        self.search_rows, self.rows, self.restart_runs = search_rows, dict(search_rows), restart_runs
        self.query_counts = Counter[str]()
        """Additions to the search's `other_queries`."""
        self._sources: dict[int, tuple[Run, Result]] = {}
        for run in restart_runs:
            self._merge_restart(run)
        if len(restart_runs) < restart_count - 1:
            self.rows |= {i: r._replace(status=UNFINISHED) for i, r in self.rows.items() if r.status == HELD}
        if replay:
            self._merge_replay(replay)

    def _merge_restart(self, run: Run) -> None:
        results = {result.image: result for result in run.results}
        self.query_counts.update(run.summary["other_queries"] | {RESTARTS: run.summary["total_queries"]})
        for index, row in self.rows.items():
            # A randomised model may misclassify the clean image in a restart only.
            result = results.get(row.image)
            if row.status != HELD or not result or result.status == MISCLASSIFIED:
                continue
            if result.status == FOOLED:
                self._sources[index] = run, result
            merged_row = result if result.status == FOOLED else row._replace(status=result.status)
            self.rows[index] = merged_row._replace(
                queries=row.queries + result.queries, detail=result.detail or merged_row.detail
            )
            self.query_counts[RESTARTS] -= result.queries

    def _merge_replay(self, replay: Replay) -> None:
        self.query_counts.update({REPLAY: 0, REPLAY_SUPERSEDED: 0})
        for index, success in replay.successes.items():
            if (row := self.rows[index]).status != HELD:
                continue
            if (outcome := replay.outcomes.get(index)) is None:
                self.rows[index] = row._replace(status=UNFINISHED)
            elif outcome.result.status == ERROR:
                self.rows[index] = row._replace(status=ERROR, detail=outcome.result.detail)
            elif outcome.result.status == FOOLED:
                self.rows[index], self._sources[index] = outcome.result, (replay.source_run, success)
                self.query_counts[REPLAY_SUPERSEDED] += row.queries
                self.query_counts[REPLAY] -= outcome.result.queries

    def copy_successes(self, store: RunStore, suffix: str) -> None:
        """Copy the other runs' successes to `store`'s images, and delete the copies that no row needs."""
        if not (self._sources or store.get_metadata(_HAS_COPIES)):
            return
        store.set_metadata(_HAS_COPIES, True)
        for index, row in self.rows.items():
            source = self._sources.get(index)
            content = source and source[0].read_adversarial_file(source[1])
            file = get_adversarial_path(index, row.image, suffix)
            path = store.directory and store.directory / file
            with wrap_write_errors(store.directory):
                if content and path and path.is_file() and path.read_bytes() == content:
                    self.rows[index] = row._replace(file=file)
                elif content:
                    self.rows[index] = store.save_image(index, row, content, suffix)
                elif path and not row.file:
                    path.unlink(missing_ok=True)
