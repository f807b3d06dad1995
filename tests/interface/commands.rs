//! The commands that report and wait.

use std::io::{BufRead, BufReader};

use gpudibs_jobs::{JobId, Tickets, index};
use gpudibs_pool::{Pool, Timestamp};
use nix::errno::Errno;
use serde_json::{Value, json};

use crate::harness::faults::{Fate, Faults, Step};
use crate::harness::*;

fn names(list: Value) -> String {
    list["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| job["job_name"].as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn a_job_is_named_by_id_hex_name_or_last() {
    let lab = Lab::new(&[("a", &[24, 24, 24])]);
    lab.wait(&lab.submit("--name 'my run'", "true"));
    let newest = lab.hold("--name 'my run'");
    for word in [&newest, &newest[newest.len() - 8..newest.len() - 2], "'my run'", "last"] {
        assert_eq!(lab.show(word)["job_id"], newest, "{word}");
    }
    let rival = lab.hold("--name 'my run'");
    lab.run("cancel 'my run'").exits(2).says("could mean 2 jobs").says(&newest).says(&rival);
    for word in ["nothing", "../x", "''"] {
        lab.run(&format!("show {word}")).exits(2).says("there is no job");
    }
}

#[test]
fn ls_shows_unfinished_and_recent_jobs_and_all_shows_the_rest() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    lab.run("ls").ok().says("no jobs");
    lab.hold("--name long");
    lab.run("run --name bad -- false").exits(1);
    (0..21).for_each(|_| drop(lab.run("run --name good -- true").ok()));
    eventually("the index is up to date", || {
        lab.json("ls")["counts"] == json!({"running": 1, "completed": 20})
    });
    assert_eq!(lab.json("ls --all")["counts"], json!({"running": 1, "completed": 21, "failed": 1}));
    assert_eq!(names(lab.json("ls --status running,failed")), "long bad");
    assert_eq!(names(lab.json("ls --everyone --status running")), "long");
    assert_eq!(names(lab.json("ls --user nobody")), "");
    lab.run("ls --status done").exits(2).says("the states are queued");
}

#[test]
fn show_gives_the_last_lines_of_a_failure() {
    let lab = Lab::with_one_gpu();
    lab.run("run --cmd 'seq 100 >&2; exit 2'").exits(2);
    let shown = lab.run("show last").ok().prints("exit code 2: 100").prints("a, GPU 0").stdout;
    assert!(
        shown.ends_with(
            "the end of stderr.log\n  91\n  92\n  93\n  94\n  95\n  96\n  97\n  98\n  99\n  100\n"
        ),
        "{shown}"
    );
}

#[test]
fn logs_keeps_the_two_streams_apart_and_untouched() {
    let lab = Lab::with_one_gpu();
    let ran = lab.run(r#"run --cmd 'printf "a\n\0\033[1m\nc"; seq 3 >&2'"#).ok();
    assert_eq!(ran.stdout, "a\n\0\x1b[1m\nc");
    let logs = lab.run("logs last --attempt 1").ok();
    assert_eq!((logs.stdout, logs.stderr), (ran.stdout, "1\n2\n3\n".into()));
    let logs = lab.run("logs last -n 1").ok();
    assert_eq!((logs.stdout.as_str(), logs.stderr.as_str()), ("c", "3\n"));
    lab.run("logs last --attempt 2").exits(2).says("has no attempt 2");
}

#[test]
fn logs_follows_until_the_job_ends() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit("", &format!("echo early; {AWAIT_GATE}; echo late"));
    let mut follower = lab.command(&format!("logs -f {id}")).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "early");
    lab.open_gate();
    assert_eq!(lines.collect::<Vec<_>>(), ["late"]);
    follower.run().ok();
}

#[test]
fn wait_exits_with_0_1_or_124() {
    let lab = Lab::new(&[("a", &[24, 24, 24])]);
    let (slow, bad) = (lab.hold(""), lab.submit("", "false"));
    lab.run(&format!("wait {slow} --timeout 50ms")).exits(124);
    let waiting = lab.command(&format!("wait {slow}")).spawn().unwrap();
    lab.open_gate();
    waiting.run().ok();
    lab.run(&format!("wait {slow} {bad}")).exits(1).says("failed: exit code 1");
    lab.run("wait --status completed").ok();
}

#[test]
fn cancel_selects_by_status() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24, 24])]);
    (0..3).for_each(|_| drop(lab.hold("")));
    assert_eq!(lab.json("cancel --status running")["jobs"].as_array().unwrap().len(), 3);
    assert_eq!((&lab.json("ls")["counts"], lab.locks()), (&json!({"cancelled": 3}), vec![]));
}

#[test]
fn a_job_on_a_host_that_is_disabled_or_unlisted_can_still_be_cancelled() {
    let mut lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let ids = [lab.hold(""), lab.hold("")];
    lab.write("pool/hosts.txt", "a\n");
    lab.set("[[hosts]]\nname = 'a'\nenabled = false");
    lab.run("gpus --long").ok().prints("running");
    lab.run(&format!("cancel {}", ids.join(" "))).ok();
    assert!(lab.locks().is_empty());
    lab.run("gpus").ok().prints("disabled");
}

#[test]
fn gpus_and_locks_say_who_is_where() {
    let lab = Lab::new(&[("a", &[24, 24, 24])]);
    let id = lab.hold("");
    lab.occupy("a", 1);
    let host = lab.json("gpus")["hosts"][0].take();
    assert_eq!((&host["host"], &host["error"]), (&json!("a"), &json!(null)));
    let of_each = |field: &str| {
        host["gpus"].as_array().unwrap().iter().map(|gpu| gpu[field].clone()).collect::<Value>()
    };
    assert_eq!(
        (of_each("free"), of_each("job_id"), of_each("index")),
        (json!([false, false, true]), json!([id, null, null]), json!([0, 1, 2]))
    );
    assert_eq!(
        (&of_each("reason")[1], &of_each("processes")[1][0]["user"]),
        (&json!("in use outside gpudibs, by outsider"), &json!("outsider"))
    );

    let lock = lab.json("locks")["locks"][0].take();
    let expected = json!({"path": lab.path("pool/locks/GPU-a-0.lock"), "host": "a", "gpu_index": 0, "gpu_uuid": "GPU-a-0", "job_id": id,
        "user": gpudibs_pool::account::my_name(), "supervisor_pid": lab.supervisor(&id)});
    expected.as_object().unwrap().iter().for_each(|(field, value)| assert_eq!(&lock[field], value));
    lab.run("locks").ok().prints(&id[id.len() - 8..]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let lab = Lab::with_one_gpu();
    lab.run("run -- seq 10").ok();
    for command in ["ls", "ls --json", "logs last", "gpus", "show last"] {
        let (_, closed) = std::io::pipe().unwrap();
        assert_eq!(lab.command(command).stdout(closed).run().ok().stderr, "", "{command}");
    }
}

#[test]
fn colour_appears_only_on_a_terminal_and_never_with_no_color() {
    let lab = Lab::with_one_gpu();
    let on_terminal = |prefix: &str| {
        lab.program("script")
            .args(["-qec", &format!("{prefix} {GPUDIBS} gpus"), "/dev/null"])
            .env("TERM", "xterm")
            .run()
            .ok()
            .prints("free")
    };
    assert!(on_terminal("").stdout.contains('\x1b'));
    assert!(!on_terminal("NO_COLOR=1").stdout.contains('\x1b'));
    assert!(!lab.run("gpus").stdout.contains('\x1b'));
}

#[test]
fn every_command_has_help_with_an_example() {
    let lab = Lab::with_one_gpu();
    let overview = lab.run("--help").ok().stdout;
    let listed =
        overview.lines().take_while(|line| *line != "Options:").filter(|line| line.starts_with("  "));
    let commands: Vec<&str> = listed.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(
        commands.starts_with(&["submit", "ls", "logs", "cancel", "gpus"])
            && commands.contains(&"clean-locks")
    );
    for command in commands {
        lab.run(&format!("{command} --help")).ok().prints(&format!("\n  gpudibs {command}"));
    }
}

#[test]
fn the_short_help_of_submit_fits_on_one_screen() {
    let lab = Lab::with_one_gpu();
    let short = lab.run("submit -h").ok().prints("--gpus").prints("submit --help").stdout;
    assert!(short.lines().count() <= 23 && short.lines().all(|line| line.chars().count() <= 80), "{short}");
    lab.run("submit --help").ok().prints("--idle-timeout").prints("--no-OPTION");
}

#[test]
fn old_jobs_are_found_through_the_index_as_they_are_without_it() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    let first = lab.submit("--name first", "true");
    let sweep = lab.submit("--name many --sweep n=1..220 --hold", "true");
    let last = lab.submit("--name newest", "true");
    [&first, &last].into_iter().for_each(|id| lab.await_status(id, "completed"));
    // These end after the newest job, and push it out of the recent ones when a job tidies up.
    lab.run("cancel --batch many").ok();
    let pool = gpudibs_pool::Pool::open(&lab.path("pool")).unwrap();
    let tidier = gpudibs_jobs::AttemptId::parse("20200101_000000_x_00000000").unwrap();
    let tickets = gpudibs_jobs::Tickets::mine(&pool).unwrap();
    gpudibs_jobs::index::retire(&pool, &tickets, &tidier, Default::default()).unwrap();
    assert_eq!(lab.names_in(&lab.mine("recent")).len(), 200);

    let hex = |id: &str| id[id.len() - 8..].to_owned();
    let many = sweep.lines().last().unwrap();
    for (word, id) in [("last", &*last), ("newest", &last), ("first", &first), ("many", many)] {
        assert_eq!(lab.show(word)["job_id"], id, "{word}");
        assert_eq!(lab.show(&hex(id))["job_id"], id);
    }
    lab.run("prune --older-than 0s").ok();
    lab.run(&format!("show {}", hex(&first))).exits(2).says("there is no job");
    assert_eq!(lab.names_in(&lab.mine("recent")), [""; 0]);
}

#[test]
fn the_sum_of_an_ended_batch_is_kept_until_it_changes() {
    let lab = Lab::with_one_gpu();
    let ids = lab.submit("--name b --sweep n=1..3", "[ {n} != 1 ] || [ $GPUDIBS_ATTEMPT = 2 ]");
    let is_summed_as = |sum: &str| {
        lab.run("wait --batch b");
        lab.await_no_process();
        // The second look reads what the first has kept.
        (0..2).for_each(|_| assert!(lab.run("ls").ok().stdout.ends_with(&format!("\n{sum}\n")), "{sum}"));
    };
    is_summed_as("2 completed, 1 failed");
    lab.run(&format!("retry {}", ids.lines().next().unwrap())).ok();
    is_summed_as("3 completed");
    lab.submit("--batch b", "false");
    is_summed_as("3 completed, 1 failed");
    let second = ids.lines().nth(1).unwrap();
    lab.write(
        &format!("pool/jobs/{second}/end.json"),
        lab.file(second, "end.json").replace("_at\": \"2", "_at\": \"1"),
    );
    lab.run("prune --older-than 1d").ok().prints("deleted 1 job");
    is_summed_as("3 completed, 1 failed");
}

#[test]
fn a_job_from_long_ago_is_found_by_the_start_of_its_hex_part_without_listing_all_jobs() {
    let lab = Lab::with_one_gpu();
    let [old, named] = ["old", "face"].map(|name| lab.submit(&format!("--name {name}"), "true"));
    lab.wait(&named);
    lab.await_no_process();
    let pool = Pool::open(&lab.path("pool")).unwrap();
    // The last of these tidies the index up. The first could be mistaken for the name.
    for hex in [0xface_0000u32].into_iter().chain((0..300).rev()) {
        let id = JobId::parse(&format!("20990101_000000_new_{hex:08x}")).unwrap();
        index::retire(&pool, &Tickets::mine(&pool).unwrap(), &id.attempt(1), Timestamp::now()).unwrap();
    }
    assert!(lab.names_in(&lab.mine("recent")).iter().all(|name| !name.ends_with(&old)));
    assert_eq!(lab.show("face")["job_id"], named);

    let refuses = |step: &Step| {
        if step.path.ends_with("jobs") { Fate::Fail(Errno::EIO) } else { Fate::Go }
    };
    let _faults = Faults::serve(&lab, &["list"], refuses);
    assert_eq!(lab.show(&old[old.len() - 8..old.len() - 3])["job_id"], old);
    lab.run("ls --all").exits(1).says("cannot list");
}
