//! Nothing of a job is more open than a file that it wrote into its workdir would be.

use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::harness::*;

const SECRET: &str = "s3cret";

/// What another user finds of the secret in the pool, in the content of files or in their names.
fn leaks(lab: &Lab) -> String {
    let search = format!("cd ../pool; grep -rls {SECRET} .; find . -path '*{SECRET}*' 2>/dev/null");
    lab.program_as(USERS[1], "sh").args(["-c", &search]).run().stdout
}

mod privileged {
    use super::*;

    on_all! {
        fn a_closed_umask_or_folder_keeps_the_command_the_logs_and_the_results_private(lab) {
            lab.make_folder("work/closed/project", 0o755);
            lab.make_folder("work/closed", 0o700);
            let file = format!(
                "[[jobs]]\nname = 'train'\nsweep = {{ v = ['{SECRET}'] }}\nsetup = ': {SECRET}'\nartifacts = ['kept']\non_end = 'echo {SECRET}'\n\
                 command = 'for to in kept $GPUDIBS_OUTPUT/x $GPUDIBS_JOB_DIR/y; do echo {{v}} >$to; done; echo {{v}}; echo Error: {{v}} >&2; false'");
            lab.write("work/jobs.toml", &file);
            lab.write("work/closed/project/jobs.toml", &file);
            for before in ["umask 077", "cd closed/project"] {
                let id = lab.shell(&format!("{before}; gpudibs batch jobs.toml")).ok().stdout.trim().to_owned();
                assert_has(&lab.wait(&id)["reason"], SECRET);
                lab.await_file(&format!("pool/jobs/{id}/on_end.log"));
                assert_eq!(leaks(&lab), "", "{before}");
            }
            lab.run("prune --older-than 0s --with-results").ok();
            assert_eq!(leaks(&lab), "");
            lab.wait(&lab.submit("", &format!("echo {SECRET}")));
            assert_has(leaks(&lab), "stdout.log");
        }
    }

    #[test]
    fn others_still_see_a_private_jobs_name_state_cards_and_times() {
        let lab = Lab::with_one_gpu().with_accounts();
        let text = format!("umask 077; ../bin/gpudibs run --name train --cmd 'echo {SECRET} >&2; exit 3'");
        lab.program_as(USERS[0], "sh").args(["-c", &text]).run().exits(3);
        let other = |arguments: &str| lab.command_as(USERS[1], arguments).run();
        let listed = other("ls --everyone --json").ok();
        let job = &listed.json()["jobs"][0];
        assert_eq!(
            (&job["job_name"], &job["reason"], place(job).as_str()),
            (&json!("train"), &json!("exit code 3"), "a:0")
        );
        assert!(
            listed.stderr.is_empty() && job["finished_at"].is_string() && !listed.stdout.contains(SECRET)
        );
        assert_eq!(other("usage --json").ok().json()["total"]["jobs"], 1);
        other(&format!("logs {}", job["job_id"].as_str().unwrap())).exits(1).says("private to user1");
    }
}

#[test]
fn init_never_opens_what_the_owner_has_closed() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    lab.run("ls").ok();
    lab.shell("chmod 700 ../pool ../pool/locks; chmod 600 ../pool/hosts.txt; echo a >../pool/hosts.txt").ok();
    lab.run("init ../pool b").ok().says("the pool is closed to other users");
    let mode = |name: &str| lab.path("pool").join(name).metadata().unwrap().mode() & 0o7777;
    assert_eq!(["", "locks", "hosts.txt", "jobs"].map(mode), [0o700, 0o700, 0o600, 0o1777]);
}

#[test]
fn without_the_disk_untracked_secrets_are_held_back_and_named() {
    let mut lab = Lab::new(&[("far", &[24])]).over_ssh("").with_unshared(&["far"], "");
    lab.write("work/tracked.env", "");
    lab.commit();
    for name in [".env", ".env.example", "token.py", "keys/id_ed25519", "keys/wandb_api_key.txt"] {
        lab.write(&format!("work/{name}"), "");
    }
    lab.write("work/keys/deploy", lab.read("ssh/user"));
    let list = |lab: &Lab| lab.run("run --env LC_ALL=C -- ls -A . keys").ok();
    let ran = list(&lab)
        .says("as they look like secrets: .env, keys/deploy, keys/id_ed25519, keys/wandb_api_key.txt;");
    assert_eq!(ran.stdout, ".:\n.env.example\nkeys\ntoken.py\ntracked.env\n\nkeys:\n");
    lab.set("sync.include = ['.env']");
    list(&lab).says("secrets: keys/deploy").prints(".env\n.env.example");
}
