//! Death and errors at every step. Each story is told once to learn its steps, and then again for each
//! of them, with a fault there. After recovery by `ls` alone, the checker judges the pool.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use nix::errno::Errno;

use crate::harness::checker::Verdict;
use crate::harness::faults::{ACTS, Fate, Faults, LOOKS, Step};
use crate::harness::*;

/// Most of a run is spent waiting.
const SIDE_BY_SIDE: usize = 5;
const HOLD: &str = "../witness 'await $LAB/gate'";

const LEAVE_RESULTS: &str = "keep kept; keep $GPUDIBS_OUTPUT/model";

const ACROSS_HOSTS: &str = "a job across hosts";
const WAITING_ACROSS_HOSTS: &str = "a job across hosts that waits";

type Story = (&'static str, fn(&Telling));

const STORIES: [Story; 13] = [
    ("results", |it| {
        it.begin();
        it.submit(&format!("--snapshot --artifact kept -- ../witness '{LEAVE_RESULTS}'"));
    }),
    ("a prune", |it| {
        let ids = [LEAVE_RESULTS, "exit 3"].map(|text| {
            it.submit(&format!("--batch b --snapshot --artifact kept -- ../witness '{text}'")).remove(0)
        });
        it.lab.await_no_process();
        it.begin();
        it.run("prune --older-than 0s");
        it.faults.take();
        it.lab.run("prune --older-than 0s").ok();
        assert_eq!(it.lab.run("--json wait --batch b").exits(1).json()["jobs"][1]["status"], "failed");
        assert_eq!(
            (it.lab.names_in("pool/jobs").contains(&ids[1]), it.lab.json("usage")["total"]["jobs"].as_u64()),
            (false, Some(2))
        );
    }),
    ("sharing", |it| {
        it.begin();
        (0..2).for_each(|_| drop(it.submit(&format!("--gpu-ids 0 --share 15 --env SHARE=15 -- {HOLD}"))));
    }),
    ("a launch", |it| {
        it.begin();
        it.submit("--gpus 2 -- ../witness :");
    }),
    ("the queue", |it| {
        it.submit(&format!("--gpus 2 -- {HOLD}"));
        it.begin();
        if let [id] = &it.submit("--retries 1 --on-end 'echo >>$LAB/told' -- ../witness 'exit 3'")[..] {
            it.submit(&format!("--after-ok {id} -- ../witness :"));
        }
    }),
    ("a cancel", |it| {
        let ids = [0, 1].map(|_| it.submit(&format!("--gpus 2 --retries 1 -- {HOLD}")).remove(0));
        eventually("the first runs", || it.lab.names_in("records").len() == 1);
        it.begin();
        if it.run(&format!("cancel {}", ids.join(" "))).code == Some(0) {
            assert_eq!(ids.map(|id| it.lab.file(&id, "end.json").contains("cancelled")), [true; 2]);
        }
    }),
    ("a warning", |it| {
        let options = "--time 2h --signal USR1@1h --resumes 1";
        let id = it
            .submit(&format!("{options} -- ../witness '[ $GPUDIBS_ATTEMPT = 2 ] || save_when_warned'"))
            .remove(0);
        eventually("it runs", || it.lab.path("ready").exists());
        let supervisor = it.lab.supervisor(&id);
        it.begin();
        if it.run(&format!("update {id} --time 1h1ms")).code == Some(0) {
            eventually("it is warned, unless its supervisor has died", || {
                it.lab.path("warned").exists() || !is_alive(supervisor)
            });
            // Otherwise the next attempt would be warned as it starts.
            it.run(&format!("update {id} --time 2h"));
        }
    }),
    ("a pre-emption", |it| {
        it.submit(&format!("--gpus 2 --preemptible -- {HOLD}"));
        eventually("it runs", || it.lab.names_in("records").len() == 1);
        it.begin();
        it.submit("--cpus 1 --mem 100M -- ../witness :");
    }),
    ("an update and a requeue", |it| {
        let [running, waiting] =
            [HOLD, "../witness :"].map(|job| it.submit(&format!("--gpus 2 -- {job}")).remove(0));
        eventually("the first runs", || it.lab.names_in("records").len() == 1);
        it.begin();
        let is_updated = it.run(&format!("update {waiting} --gpus 1")).code == Some(0);
        let is_requeued = it.run(&format!("requeue {running}")).code == Some(0);
        it.end();
        assert!(
            !is_updated
                || it.lab.show(&waiting)["gpu_indices"].as_array().is_none_or(|cards| cards.len() == 1)
        );
        assert!(!is_requeued || it.lab.show(&running)["attempt"] == 2);
    }),
    ("settling", |it| {
        let id = it.submit(&format!("--retries 1 -- {HOLD}")).remove(0);
        eventually("it runs", || it.lab.names_in("records").len() == 1);
        it.lab.runners().into_iter().for_each(end_process);
        it.lab.crash(&id);
        it.begin();
    }),
    (ACROSS_HOSTS, |it| {
        it.begin();
        it.submit("--nodes 2 -- ../witness 'exit $((3 * NODE_RANK))'");
    }),
    (WAITING_ACROSS_HOSTS, |it| {
        let id = it.submit("--nodes 2 --hold -- ../witness :").remove(0);
        it.begin();
        if it.run(&format!("release {id}")).code != Some(0) {
            it.faults.take();
            it.lab.run(&format!("release {id}"));
        }
    }),
    ("a batch", |it| {
        let id = it.submit("--batch b -- ../witness 'exit 3'").remove(0);
        it.lab.await_status(&id, "failed");
        it.lab.await_no_process();
        it.begin();
        it.run(&format!("retry {id}"));
        it.submit("--sweep n=1..2 --max-running 1 -- ../witness ': {n}'");
    }),
];

#[test]
fn the_promises_hold_whoever_dies_after_whichever_step() {
    let hit = at_every_step(|step| step.commits().then_some(Fate::Die), |_, _| {});
    for role in ["launcher", "reconcile", "helper", "supervisor", "runner", "on-end"] {
        assert!(hit.iter().any(|point| point.role == role), "no {role} died");
    }
    let page = include_str!("../../docs/reliability.md").split("## On NFS").next().unwrap();
    let documented: Vec<&str> =
        page.lines().filter_map(|line| line.strip_suffix("` |")?.rsplit("| `").next()).collect();
    assert!(documented.len() > 10);
    for name in documented {
        assert!(hit.iter().any(|point| point.name == name), "nobody died after the step `{name}`");
    }
}

#[test]
fn a_link_rename_or_mkdir_that_reports_failure_after_it_succeeded_changes_nothing() {
    // These are what a resent call is told, when it finds its own work done.
    let lie = |step: &Step| match () {
        () if step.is("link") || step.is("mkdir") => Some(Fate::Lie(Errno::EEXIST)),
        () if step.is("rename") || step.is("remove") => Some(Fate::Lie(Errno::ENOENT)),
        () => None,
    };
    at_every_step(lie, |clean, faulty| assert_eq!((&faulty.ends, faulty.runs), (&clean.ends, clean.runs)));
}

#[test]
fn the_promises_hold_whichever_call_keeps_meeting_a_stale_handle() {
    let is_file_call = |step: &Step| {
        ["open", "stat", "list", "create", "link", "rename", "touch", "remove"]
            .iter()
            .any(|verb| step.is(verb))
    };
    at_every_step(move |step| is_file_call(step).then_some(Fate::Fail(Errno::ESTALE)), |_, _| {});
}

#[test]
fn the_promises_hold_whichever_sync_exceeds_the_quota() {
    at_every_step(|step| step.is("sync").then_some(Fate::Fail(Errno::EDQUOT)), |_, _| {});
}

/// bash's own trap kills `launch.sh` before each of its commands in turn, with and without its supervisor.
#[test]
fn the_promises_hold_wherever_the_script_dies() {
    let tell = |victims: &str, step: usize| {
        let it = Telling::new(1, None, |_| None);
        let trap = format!("echo >>$LAB/steps; [ $(wc -l <$LAB/steps) != {step} ] || kill -KILL {victims}");
        it.lab.write("trap", format!("unset BASH_ENV; set -T; trap '{trap}' DEBUG"));
        it.submit(&format!(
            "--env BASH_ENV={} --setup : -- ../witness 'exit 3'",
            it.lab.path("trap").display()
        ));
        it.end();
        it.lab.read("steps").lines().count()
    };
    let steps = tell("", 0);
    assert!(steps > 30, "{steps}");
    let runs: Vec<_> = (1..=steps).flat_map(|step| [("$$", step), ("$PPID $$", step)]).collect();
    parallel_map(&runs, |&(victims, step)| assert!(tell(victims, step) >= step));
    println!("{} runs", runs.len());
}

/// A step. One that writes is told from its repetitions by what the same process committed last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Point {
    role: &'static str,
    name: String,
    after: String,
}

/// Returns the points at which a fault was met. `compare` gets the outcomes without and with it.
fn at_every_step(
    fault: impl Fn(&Step) -> Option<Fate> + Copy + Send + Sync + 'static,
    compare: impl Fn(&Verdict, &Verdict) + Sync,
) -> Vec<Point> {
    let (hit, mut tries, mut struck) = (Mutex::new(Vec::new()), 0, BTreeSet::new());
    // Most points come in several stories, so the short pass strikes each only in its first.
    let is_whole = std::env::var_os("GPUDIBS_TEST_EVERY_POINT").is_some();
    for (title, story) in STORIES {
        let tell = |target: Option<Point>| {
            let it = Telling::new(if title.starts_with(ACROSS_HOSTS) { 2 } else { 1 }, target, fault);
            story(&it);
            (it.end(), std::mem::take(&mut *it.log.lock().unwrap()))
        };
        let (clean, Log { mut points, .. }) = tell(None);
        points.retain(|point| is_whole || struck.insert(point.clone()));
        println!("{title}: {} points", points.len());
        tries += points.len();
        parallel_map(&Vec::from_iter(points), |point| {
            let (verdict, log) = tell(Some(point.clone()));
            compare(&clean, &verdict);
            hit.lock().unwrap().extend(log.victim.map(|_| point.clone()));
        });
    }
    // Which of two processes takes a step is up to them, so a few are not met again.
    let hit = hit.into_inner().unwrap();
    println!("{} of {tries} points met", hit.len());
    assert!(hit.len() > tries * 3 / 4, "only {} of {tries} points were met", hit.len());
    hit
}

#[derive(Default)]
struct Log {
    has_begun: bool,
    points: BTreeSet<Point>,
    last_commits: HashMap<i32, String>,
    /// The process that met the fault, and how often it has.
    victim: Option<(i32, u32)>,
}

/// One run of a story.
struct Telling {
    faults: RefCell<Option<Faults>>,
    lab: Lab,
    log: Arc<Mutex<Log>>,
    accepted: RefCell<Vec<String>>,
}

impl Telling {
    fn new(
        hosts: usize,
        target: Option<Point>,
        fault: impl Fn(&Step) -> Option<Fate> + Send + 'static,
    ) -> Telling {
        let (lab, log) = (
            Lab::new(&[("a", &[24, 24][..]), ("b", &[24, 24])][..hosts]).with_witness(),
            Arc::new(Mutex::new(Log::default())),
        );
        let shared = log.clone();
        let faults = Faults::serve(&lab, &[&ACTS[..], &LOOKS].concat(), move |step| {
            let mut log = shared.lock().unwrap();
            let tells_apart = step.commits() || step.is("sync");
            let after = log.last_commits.get(&step.pid).filter(|_| tells_apart).cloned().unwrap_or_default();
            let point = Point { role: step.role, name: step.name.clone(), after };
            let fate = fault(step).filter(|_| log.has_begun);
            // gpudibs tries four times, so that fewer would only test that loop.
            let repeats = if fate == Some(Fate::Fail(Errno::ESTALE)) { 4 } else { 1 };
            let met =
                log.victim.map_or(Some(0), |(pid, met)| (pid == step.pid && met < repeats).then_some(met));
            if let Some((fate, met)) = fate.zip(met).filter(|_| target.as_ref() == Some(&point)) {
                log.victim = Some((step.pid, met + 1));
                return fate;
            }
            log.points.extend(fate.map(|_| point));
            log.last_commits.extend(step.commits().then(|| (step.pid, step.name.clone())));
            Fate::Go
        });
        Telling { faults: Some(faults).into(), lab, log, accepted: RefCell::default() }
    }

    /// What comes before only sets the scene.
    fn begin(&self) {
        self.log.lock().unwrap().has_begun = true;
    }

    /// A command may be killed or refuse, but then it says why.
    fn run(&self, arguments: &str) -> Ran {
        let ran = self.lab.run(arguments);
        assert!(matches!(ran.code, None | Some(0)) || ran.stderr.contains("error: "), "{ran:?}");
        ran
    }

    fn submit(&self, arguments: &str) -> Vec<String> {
        let ids: Vec<String> =
            self.run(&format!("submit {arguments}")).stdout.lines().map(Into::into).collect();
        self.accepted.borrow_mut().extend(ids.clone());
        ids
    }

    fn end(&self) -> Verdict {
        let lab = &self.lab;
        lab.open_gate();
        assert!(
            lab.recover(&[&|arguments| lab.command(arguments)]),
            "{:#?}",
            (lab.judge(&[]), lab.processes())
        );
        self.faults.take();
        if !lab.locks().is_empty() {
            // Cards stay kept for moments after an asker has died.
            let now = if lab.locks().iter().any(|name| name.ends_with(".promises")) { "" } else { "--now" };
            let hosts = lab.read("pool/hosts.txt");
            hosts.lines().for_each(|host| {
                drop(lab.run(&format!("run {now} --host {host} --gpus 2 -- ../witness :")).ok())
            });
            lab.await_no_process();
        }
        assert!(lab.read("told").len() <= 1, "--on-end ran twice");
        lab.judge(&self.accepted.borrow()).assert_clean()
    }
}

/// Goes on after a failure, so that one run shows them all.
fn parallel_map<T: Sync + Debug>(items: &[T], work: impl Fn(&T) + Sync) {
    let (next, failed) = (Mutex::new(items.iter()), Mutex::new(Vec::new()));
    let take = || next.lock().unwrap().next();
    let work = |item| {
        catch_unwind(AssertUnwindSafe(|| work(item))).inspect_err(|_| eprintln!("that was at {item:?}"))
    };
    std::thread::scope(|scope| {
        for _ in 0..SIDE_BY_SIDE {
            scope.spawn(|| {
                std::iter::from_fn(take)
                    .filter(|item| work(item).is_err())
                    .for_each(|item| failed.lock().unwrap().push(item))
            });
        }
    });
    assert_eq!(failed.into_inner().unwrap().len(), 0);
}
