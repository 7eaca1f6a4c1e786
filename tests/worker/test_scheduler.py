"""With a clock that only the slices advance."""

import itertools
import math

import pytest

from worldsvc.clock import Clock, Moment
from worldsvc.slices import Offer, Turn
from worldsvc.worker.scheduling.lane import Lane, Task
from worldsvc.worker.scheduling.scheduler import JOB_SHARE, JOBS, LINGER_S, LIVE_SLICES_AHEAD, SHORT_SLICE_S, Scheduler


class Bench:
    def __init__(self):
        self.now, self.ran = 0.0, []
        self.scheduler = Scheduler(lambda: self.now)

    def add(self, lane, name, slices, seconds=0.001):
        def work():
            for index in range(slices):
                if index:
                    yield
                self.now += seconds
                self.ran.append(name)

        self.scheduler.add(lane, Task(name, work()))

    def run(self, slices):
        for _ in range(slices):
            self.scheduler.run_slice()
        return "".join(self.ran[-slices:])


def test_a_models_steps_run_in_order_and_models_share_the_time():
    bench = Bench()
    bench.add("big", "A", 3, seconds=0.0025)
    bench.add("big", "B", 1)
    bench.add("small", "x", 6)
    assert bench.run(10) == "AxxxAxxAxB" and bench.scheduler.delay() == math.inf


def test_a_live_step_takes_over_at_the_next_slice_and_jobs_wait_a_moment_after_it():
    bench = Bench()
    bench.add(JOBS, "j", 100, seconds=0.1)
    assert bench.scheduler.delay() == 0 and bench.run(2) == "jj"
    bench.add("model", "s", 5)
    assert bench.run(6) == "sjssss"
    assert bench.scheduler.delay() == pytest.approx(LINGER_S)


@pytest.mark.parametrize("job_slice", [0.0005, 0.05])
def test_jobs_keep_a_small_share_under_endless_live_work(job_slice):
    bench = Bench()
    bench.add("model", "s", 10**6)
    bench.add(JOBS, "j", 10**6, job_slice)
    ran = bench.run(20_000)
    assert ran.count("j") * job_slice / (ran.count("s") * 0.001) == pytest.approx(JOB_SHARE, rel=0.05)


def test_later_arrivals_do_not_hold_up_an_offer():
    def offering():
        yield Offer("kind", None, None)

    lane = Lane(0, 16)
    lane.tasks.append(oldest := Task("oldest", offering()))
    for number in range(10):
        lane.tasks.append(Task(str(number), iter(())))
        lane.run_slice()
    assert oldest not in lane.tasks


def replay(bench, name, changes, seconds):
    for _ in range(changes):
        yield Turn.GIVE_WAY
        bench.now += seconds
        bench.ran.append(name)


def test_a_step_that_could_be_batched_waits_for_one_change_of_a_replay():
    def step():
        yield Offer("kind", None, None)
        bench.ran.append("s")

    bench = Bench()
    bench.scheduler = Scheduler(lambda: bench.now, max_batch=16)
    bench.scheduler.add("model", Task("s", step()))
    bench.scheduler.add("model", Task("R", replay(bench, "R", 100, 0.1)))
    bench.run(6)
    assert "s" in bench.ran[:2]


def test_a_short_replay_and_a_long_one_share_the_time():
    bench = Bench()
    bench.scheduler.add("model", Task("R", replay(bench, "R", 100, 0.1), pause=None))
    bench.scheduler.add("model", Task("r", replay(bench, "r", 100, 0.021), pause=None))
    bench.run(14)
    assert "".join(bench.ran) == "RrrrrrRrrrrr"


class Gpu(Clock):
    """A slice takes the host 0.1 ms to launch, whatever it takes the device. `ran` has each one's start and end."""

    def __init__(self, models=1):
        super().__init__(lambda: self.host)
        self.host = self.busy_until = 0.0
        self.due, self.ran, self.waits = [], [], 0
        self.scheduler = Scheduler(device_clock=self, models=models)

    def mark(self):
        self.due.append((moment := Moment(self.host), max(self.host, self.busy_until)))
        return moment

    def poll(self):
        while self.due and self.due[0][1] <= self.host:
            moment, moment.reached = self.due.pop(0)

    def wait_for(self, moment):
        self.waits += 1
        self.host = max([self.host, *(due for each, due in self.due if each is moment)])

    def add(self, lane, name, slices, seconds):
        def work():
            for index in range(slices):
                if index:
                    yield
                self.host += 0.0001
                start = max(self.host, self.busy_until)
                self.busy_until = start + seconds
                self.ran.append((name, start, self.busy_until))

        self.scheduler.add(lane, Task(name, work()))

    def run(self, slices):
        for _ in range(slices):
            self.scheduler.run_slice()

    def seconds(self, name):
        return sum(end - start for each, start, end in self.ran if each == name)

    def gaps(self):
        return [later[1] - earlier[2] for earlier, later in itertools.pairwise(self.ran)]


def test_models_share_a_gpus_time_and_not_its_launches_and_keep_it_busy():
    gpu = Gpu(models=2)
    gpu.add("big", "A", 10**6, 0.01)
    gpu.add("small", "x", 10**6, 0.001)
    gpu.run(2000)
    assert gpu.seconds("A") == pytest.approx(gpu.seconds("x"), rel=0.05)
    assert max(gpu.gaps()) == 0


@pytest.mark.parametrize("job_slice", [0.0005, 0.05])
def test_jobs_get_their_share_of_a_gpus_time(job_slice):
    gpu = Gpu()
    gpu.add("model", "s", 10**6, 0.001)
    gpu.add(JOBS, "j", 10**6, job_slice)
    gpu.run(20_000)
    assert gpu.seconds("j") / gpu.seconds("s") == pytest.approx(JOB_SHARE, rel=0.05)


@pytest.mark.parametrize("job_slice", [0.002, 0.3])
def test_a_live_step_finds_little_of_a_job_queued_on_a_gpu(job_slice):
    gpu = Gpu()
    gpu.add(JOBS, "j", 100, job_slice)
    gpu.run(50)
    assert max(gpu.gaps()[1:]) == pytest.approx(0 if job_slice < SHORT_SLICE_S else 0.0001)
    arrival = gpu.host
    gpu.add("model", "s", 1, 0.001)
    gpu.run(1)
    name, start, _ = gpu.ran[-1]
    assert name == "s" and start - arrival < SHORT_SLICE_S


@pytest.mark.parametrize(("models", "has_impatient_sessions"), [(1, False), (2, False), (1, True)])
def test_the_host_waits_for_a_live_step_only_where_other_work_could_want_it(models, has_impatient_sessions):
    gpu = Gpu(models)
    gpu.scheduler.has_impatient_sessions = has_impatient_sessions
    is_alone = models == 1 and not has_impatient_sessions
    gpu.add("model", "s", 100, 0.01)
    gpu.run(100)
    queued = round((gpu.busy_until - gpu.host) / 0.01)
    assert (queued, gpu.waits) == ((99, 0) if is_alone else (LIVE_SLICES_AHEAD, 100 - LIVE_SLICES_AHEAD))
