//! Between users, with real accounts, either umask and `hidepid`. Needs root.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const VICTIM: u32 = USERS[0];
const OTHER: u32 = USERS[1];
const SECRET: &str = "0pen-sesame";
/// Sets the terminal's title, clears its screen in two spellings, and turns the text round.
const ESCAPES: &str = "\u{1b}]0;x\u{7}\u{1b}[2J\u{9b}2J\u{202e}";

fn shell(lab: &Lab, uid: u32, text: &str) -> Command {
    let mut shell = lab.program_as(uid, "sh");
    shell.arg("-c").arg(format!("PATH=$LAB/bin:$PATH; {text}"));
    shell
}

fn id_from(command: &mut Command) -> String {
    command.run().ok().stdout.lines().next().unwrap().into()
}

/// Each in a thread of its own, to which its accounts belong.
fn with_either_umask(test: impl Fn(&str) + Sync) {
    std::thread::scope(|scope| drop(["077", "002"].map(|umask| scope.spawn(|| test(umask)))));
}

#[test]
fn one_user_clears_anothers_dead_lock_and_never_a_live_one() {
    with_either_umask(|umask| {
        let lab = Lab::with_one_gpu().with_accounts();
        let as_user = |uid, text: &str| shell(&lab, uid, &format!("umask {umask}; {text}"));
        let id = id_from(&mut as_user(VICTIM, &format!("gpudibs submit --cmd '{AWAIT_GATE}'")));
        lab.await_status(&id, "running");
        let (supervisor, leader) = (lab.supervisor(&id), lab.file(&id, "pid").trim().parse::<i32>().unwrap());
        as_user(OTHER, &format!("test -e /proc/{supervisor}")).run().exits(1);
        as_user(OTHER, "gpudibs ls --everyone").run().ok().prints("user1").prints("running");
        let intrude = || as_user(OTHER, "gpudibs clean-locks --force a; gpudibs run --now -- true").run();

        intrude().exits(75).says("running user1's job");
        end_process(supervisor);
        intrude().exits(75).says("running user1's job");
        signal(-leader, Signal::SIGKILL);
        eventually("the dead lock is cleared", || intrude().code == Some(0));
        as_user(VICTIM, "gpudibs wait last").run().exits(1).says("lost");
    });
}

#[test]
fn nobody_cancels_alters_or_reads_the_environment_of_anothers_job() {
    with_either_umask(|umask| {
        let lab = Lab::with_one_gpu().with_accounts();
        let submit = |options: &str| {
            let text =
                format!("umask {umask}; gpudibs submit {options} --on-end ': {SECRET}' --cmd '{AWAIT_GATE}'");
            id_from(shell(&lab, VICTIM, &text).env("TOKEN", SECRET))
        };
        let (running, waiting) =
            (submit("--setup :"), submit("--batch b --snapshot --workdir $(mktemp -dp .)"));
        lab.await_status(&running, "running");
        for verb in ["cancel", "retry", "hold", "release", "priority 5"] {
            lab.command_as(OTHER, &format!("{verb} {running} {waiting}")).run().exits(1).says("is user1's");
        }
        let look = |uid, text: &str| shell(&lab, uid, text).env("WORD", SECRET).run().stdout;
        assert_eq!(look(OTHER, "find ../pool/jobs/* ../pool/users/user1 -writable"), "");
        shell(&lab, OTHER, &format!("cd ../pool; mv jobs/{waiting} jobs/x || mv users/user1 users/x"))
            .run()
            .exits(1);
        let search = r#"echo "$WORD" | grep -rlsFf - ../pool"#;
        assert!(look(VICTIM, search).ends_with("/env\n"));
        assert_eq!(look(OTHER, search), "");
        assert!(lab.processes().iter().all(|(_, line)| !line.contains(SECRET)));
        lab.command_as(OTHER, "prune --older-than 0s").run().ok();
        lab.open_gate();
        lab.await_status(&waiting, "completed");
        lab.await_no_process();
        assert_eq!(look(OTHER, "find ../pool/jobs/* ../pool/users/user1 -writable"), "");
    });
}

#[test]
fn a_forged_ticket_helper_or_job_folder_is_never_run() {
    let lab = Lab::with_one_gpu().with_accounts();
    let forged = id_from(&mut lab.command_as(OTHER, "submit --hold --cmd 'touch $LAB/work/ran'"));
    let holder = id_from(lab.command_as(VICTIM, "submit --cmd").arg(AWAIT_GATE));
    let failing = id_from(&mut lab.command_as(VICTIM, "submit --retries 1 -- false"));
    // The other user's job passes itself off as the victim's, and as the next attempt of one of theirs.
    let forge = format!(
        r#"cd ../pool; sed -i s/user2/user1/ jobs/{forged}/job.json; chmod 777 jobs/{forged} jobs/{forged}/*
           cp -r jobs/{forged} jobs/{failing}.2; cp -r users/user2 users/user3"#
    );
    shell(&lab, OTHER, &forge).run().ok();
    // No other user could write these, and even so they lead nowhere.
    let ticket =
        lab.read(&format!("pool/users/user2/tickets/{forged}")).replace("\"held\": true", "\"held\": false");
    for name in [forged.clone(), format!("{failing}.2")] {
        lab.write(&format!("pool/users/user1/tickets/{name}"), &ticket);
    }
    lab.open_gate();
    lab.await_status(&holder, "completed");
    lab.await_status(&format!("{failing}.3"), "failed");
    lab.command_as(VICTIM, &format!("retry {forged}")).run().exits(1).says("is user2's");

    // A folder that waits for its user, with a helper under the right name.
    let helper = format!("pool/users/user3/bin/{}", lab.names_in("pool/users/user3/bin")[0]);
    lab.write(&helper, "#!/bin/sh\ntouch $LAB/work/ran\n");
    lab.command_as(USERS[2], "submit -- true").run().exits(2).says("users/user3 cannot be trusted");
    lab.await_no_process();
    assert!(!lab.path("work/ran").exists());
}

#[test]
fn links_fifos_folders_and_huge_files_make_nobody_write_hang_or_print() {
    let plants: [fn(&Path, &Path); 5] = [
        |path, private| symlink(private.join("file"), path).unwrap(),
        |path, private| symlink(private, path).unwrap(),
        |path, _| nix::unistd::mkfifo(path, nix::sys::stat::Mode::all()).unwrap(),
        |path, _| fs::create_dir_all(path.join("deeper")).unwrap(),
        |path, _| File::create(path).unwrap().set_len(1 << 40).unwrap(),
    ];
    let scene = Scene::new();
    let private = scene.lab.path("work/private");
    shell(&scene.lab, VICTIM, &format!("umask 077; mkdir private; echo {SECRET} >private/file")).run().ok();
    let stamp = || {
        ["", "file"]
            .map(|name| private.join(name).metadata().unwrap())
            .map(|it| (it.ctime(), it.ctime_nsec()))
    };
    let before = stamp();
    // To copy a log is what `logs` is for, however large.
    for (path, plant) in
        scene.paths.iter().flat_map(|path| plants.iter().enumerate().map(move |plant| (path, plant)))
    {
        if plant.0 < 4 || !path.to_string_lossy().ends_with(".log") {
            scene.with_replaced(path, || plant.1(path, &private));
        }
    }
    assert_eq!(stamp(), before);
}

#[test]
fn escape_sequences_and_extreme_numbers_in_anothers_files_harm_nobody() {
    let scene = Scene::new();
    scene.look_around(Path::new("as it is"), true);
    let mut forgeries = 0;
    for path in &scene.paths {
        let Ok(record) = serde_json::from_slice::<Value>(&fs::read(path).unwrap_or_default()) else {
            continue;
        };
        // Whatever keeps the record readable is changed at once, since a reader stops at the first fault.
        for extreme in [Extreme::Text, Extreme::Large, Extreme::Small] {
            let forged = forge(path, &record, extreme);
            forgeries += usize::from(forged != record);
            scene.with_replaced(path, || fs::write(path, forged.to_string()).unwrap());
        }
    }
    assert!(forgeries > 20, "{forgeries}");
}

#[derive(Clone, Copy)]
enum Extreme {
    Text,
    Large,
    Small,
}

fn forge(path: &Path, record: &Value, extreme: Extreme) -> Value {
    use gpudibs_jobs::{Claim, End, Spec, Ticket};
    fn reads<T: serde::de::DeserializeOwned>(record: &Value) -> bool {
        T::deserialize(record).is_ok()
    }
    let readers: [fn(&Value) -> bool; 8] = [
        reads::<Spec>,
        reads::<Claim>,
        reads::<End>,
        reads::<Ticket>,
        reads::<gpudibs_locks::Lock>,
        reads::<gpudibs_queue::runner_status::RunnerStatus>,
        reads::<gpudibs_pool::Hints>,
        |_| true,
    ];
    let is_read = readers.into_iter().find(|reads| reads(record)).unwrap_or_else(|| panic!("{path:?}"));
    let values = match extreme {
        Extreme::Text => vec![json!(format!("../{ESCAPES}")), json!("9999-12-31T23:59:59Z")],
        Extreme::Large => vec![json!(u64::MAX), json!(i64::MAX), json!(u32::MAX), json!(i32::MAX)],
        Extreme::Small => vec![json!(i64::MIN), json!(i32::MIN), json!(0), json!("0000-01-01T00:00:00Z")],
    };
    let mut forged = record.clone();
    for pointer in leaves(record, String::new()).into_iter().filter(|pointer| pointer != "/version") {
        let with = |value: &Value| {
            let mut changed = forged.clone();
            *changed.pointer_mut(&pointer).unwrap() = value.clone();
            changed
        };
        forged = values.iter().map(with).find(is_read).unwrap_or(forged);
    }
    forged
}

fn leaves(value: &Value, at: String) -> Vec<String> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, field)| leaves(field, format!("{at}/{key}"))).collect()
        }
        Value::Array(items) => {
            (0..).zip(items).flat_map(|(key, item)| leaves(item, format!("{at}/{key}"))).collect()
        }
        _ => vec![at],
    }
}

/// A pool in which the other user has a failed job, a running one and a waiting batch, all oddly named.
struct Scene {
    lab: Lab,
    jobs: [String; 3],
    /// What the other user can replace, and the victim may read or write.
    paths: Vec<PathBuf>,
}

impl Scene {
    fn new() -> Scene {
        let lab = Lab::new(&[("a", &[24, 24])]).with_accounts();
        let submit = |options: &str, text: &str| {
            let mut submit = lab.command_as(OTHER, &format!("submit {options} --cmd"));
            id_from(submit.arg(format!("{text} # {ESCAPES}")).args(["--name", &format!("x{ESCAPES}")]))
        };
        let failed = submit("", &format!("echo '{ESCAPES}'; echo '{ESCAPES}' >&2; exit 1"));
        lab.await_status(&failed, "failed");
        let running = submit("--time 1h", "exec sleep 3600");
        lab.await_status(&running, "running");
        let waiting = submit(&format!("--batch 'b{ESCAPES}' --max-running 1 --gpu-ids 0 --time 1h"), "true");
        eventually("its runner has probed", || {
            shell(&lab, OTHER, "grep -rq GPU- ../pool/users/user2/runners").run().code == Some(0)
        });
        // Stopped, so that they put nothing back.
        lab.freeze(&running);
        lab.runners().into_iter().for_each(|pid| signal(pid, Signal::SIGSTOP));
        let find = "find $LAB/pool -mindepth 2 -user user2 ! -name env ! -name 'launch*' ! -path '*/bin*' ! -path '*/inbox*'";
        let mut paths: Vec<PathBuf> =
            shell(&lab, OTHER, find).run().ok().stdout.lines().map(Into::into).collect();
        paths.extend(
            ["locks/GPU-a-1.lock", "hosts/GPU-a-1.lock.released"].map(|name| lab.path("pool").join(name)),
        );
        Scene { jobs: [failed, running, waiting], paths, lab }
    }

    fn with_replaced(&self, path: &Path, plant: impl FnOnce()) {
        let kept = self.lab.path("kept");
        let existed = fs::rename(path, &kept).is_ok();
        plant();
        lchown(path, Some(OTHER), None).unwrap();
        self.look_around(path, !path.starts_with(self.lab.path("pool/jobs")));
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
        if existed {
            fs::rename(kept, path).unwrap();
        }
    }

    /// The victim's commands end, print nothing that they should not, and still get a job run.
    fn look_around(&self, planted: &Path, submits: bool) {
        shell(&self.lab, OTHER, "touch -ch ../pool/users/user2/runners/*").run();
        let about_one = self
            .jobs
            .iter()
            .filter(|id| planted.to_string_lossy().contains(*id) || !planted.starts_with("/"));
        let mut commands: Vec<String> = about_one
            .flat_map(|id| {
                ["show", "--json show", "logs", "wait --timeout 0s"].map(|verb| format!("{verb} {id}"))
            })
            .collect();
        commands
            .extend(["ls --everyone", "ls --everyone --all --status queued,running,failed"].map(Into::into));
        commands.extend(
            ["locks", "gpus", "clean-locks --dry-run", "run --now --gpu-ids 1 -- true"]
                .map(Into::into)
                .into_iter()
                .filter(|_| submits),
        );
        for arguments in commands {
            let ran = shell(&self.lab, VICTIM, &format!("timeout -s KILL 90 gpudibs {arguments}")).run();
            let context = format!("with {planted:?}, `{arguments}`: {ran:?}");
            let is_own_card =
                planted.ends_with("locks/GPU-a-1.lock") || planted.to_string_lossy().contains("/tickets/");
            let codes: &[i32] = match arguments.split(' ').next() {
                Some("run") if is_own_card => &[0, 75],
                Some("show" | "--json" | "logs" | "wait") => &[0, 1, 2, 124],
                _ => &[0],
            };
            assert!(ran.code.is_some_and(|code| codes.contains(&code)), "{context}");
            let printed = ran.stdout + &ran.stderr;
            assert!(
                !printed.contains(SECRET) && !printed.contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{202e}']),
                "{context}"
            );
        }
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        self.lab.end_all();
    }
}

#[test]
fn a_booking_keeps_others_out_and_ends_nothing_of_theirs_and_sharers_of_two_users_go_together() {
    let lab = Lab::new(&[("a", &[24, 24])]).with_accounts();
    let run = |user: usize, arguments: &str| lab.command_as(USERS[user], arguments).run();
    let running = run(1, &format!("submit --gpu-ids 0 --cmd '{AWAIT_GATE}'")).ok().stdout;
    let booking = run(0, "book --gpu-ids 0 --at now --for 1h").ok().says("is running user2's job").stdout;
    run(1, &format!("unbook {booking}")).exits(1).says("is user1's");
    (0..2).for_each(|user| drop(run(user, &format!("submit --now --share 10 --cmd '{AWAIT_GATE}'")).ok()));
    run(2, "submit --now --share 10 -- true").exits(75).says("3 GB left");
    lab.open_gate();
    run(1, &format!("wait {running}")).ok();
    run(1, "submit --now --gpu-ids 0 -- true").exits(75).says("booked by user1");
    run(0, "run --now --gpu-ids 0 -- true").ok();
}
