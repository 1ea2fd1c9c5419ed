"""Fit the predictor to the winners and trials in tuning_db/, and write it there. It needs no GPU."""

import argparse
import statistics
from collections import defaultdict

from tunegen import files
from tunegen.kernels.candidate import Candidate
from tunegen.ops import get_op
from tunegen.predictor.fitting import Case, fit
from tunegen.predictor.model import shipped_path
from tunegen.predictor.ranking import Ranking
from tunegen.predictor.timings import Timing, on_one_scale
from tunegen.tuning.kept_trials import folder_of, read_kept
from tunegen.winners.freshness import problem_of
from tunegen.winners.sources import file_rows

FOLDS = 4
LEAST_TRIALS = 10  # of a problem on which the choice among them is judged


def cases_of(table):
    """A problem with trials and no row has its fastest trial for a winner. Its stand-in's trials are its own too."""
    rows = list(file_rows(table).values())
    timings = defaultdict(list)
    for trial in read_kept(folder_of(table)):
        problem = get_op(trial.op).problem(**trial.problem)
        timings[problem].append(Timing(Candidate(trial.template, trial.config), trial.time_us, trial.is_final))
    times = {problem: timed for problem, each in timings.items() if (timed := on_one_scale(each))}
    winners = {problem_of(row): {Candidate(row.template, row.config): row.time_us} for row in rows}
    for problem in {**winners, **times}:
        winner = winners.get(problem) or dict([min(times[problem].items(), key=lambda pair: pair[1])])
        timed = times.get(problem.stand_in, {}) | times.get(problem, {})
        yield Case(problem, rows[0].gpu, winner | timed | winner)


def shipped_cases():
    return [case for table in sorted(files.SHIPPED_TABLES.glob("*.json")) for case in cases_of(table)]


def layer_of(case):
    """What problems share if they differ only in their bucket, format or GPU."""
    op = case.problem.op
    return tuple(getattr(case.problem, name) for name in op.sizes if name != "m" or not op.buckets)


def held_out_shares(cases):
    """By op and problem: the best time over that of the trial which a fit without its layer ranks first."""
    layers, shares = sorted(set(map(layer_of, cases))), defaultdict(list)
    for fold in range(FOLDS):
        held_out = layers[fold::FOLDS]
        predictor = fit([case for case in cases if layer_of(case) not in held_out])
        for problem, gpu, times in (case for case in cases if layer_of(case) in held_out):
            if len(times) >= LEAST_TRIALS:
                ranking = Ranking(predictor, problem, gpu)
                predicted = ranking.log_times(times, promising=True) or ranking.log_times(times, promising=False)
                best = min(times.values())
                blind = statistics.geometric_mean(best / times[each] for each in predicted)
                shares[problem.op.name].append((best / times[min(predicted, key=predicted.get)], blind))
    return shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", action="store_true", help="write nothing: rank the trials of layers left out of it")
    arguments, cases = parser.parse_args(), shipped_cases()
    if arguments.judge:
        for op, pairs in sorted(held_out_shares(cases).items()):
            shares, blind = zip(*pairs, strict=True)
            print(
                f"{op}: {statistics.geometric_mean(shares):.0%} of the best trial's speed on {len(shares)} problems, "
                f"{min(shares):.0%} at worst; {statistics.geometric_mean(blind):.0%} for a blind choice"
            )
        return
    shipped_path().parent.mkdir(exist_ok=True)
    files.write_atomically(shipped_path(), fit(cases).dump().encode())
    print(f"Wrote {shipped_path()}: {len(cases)} problems, {sum(len(case.times) for case in cases):,} times")


if __name__ == "__main__":
    main()
