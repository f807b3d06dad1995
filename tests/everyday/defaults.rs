//! `gpudibs.toml`, profiles, the user's own defaults, and trust.

use serde_json::json;

use crate::harness::*;

const USER_FILE: &str = "home/.config/gpudibs/config.toml";

fn in_checkout(defaults: &str) -> Lab {
    let lab = Lab::new(&[("a", &[24, 24])]);
    lab.write("work/gpudibs.toml", defaults);
    lab.write("work/deep/code", "");
    lab.commit();
    lab
}

#[test]
fn the_command_line_wins_over_a_profile_the_project_and_the_user_in_that_order() {
    let lab = in_checkout("time = '2h'\ngpus = 2\n[profiles.quick]\ntime = '5m'\ngpus = 1\n");
    lab.write(USER_FILE, "time = '9h'\npriority = 3\n[profiles.quick]\ntime = '1m'\nname = 'mine'\n");
    let asked = |options: &str| {
        let job = lab.json(&format!("submit --hold --workdir deep {options} -- true"));
        json!(["time_limit_seconds", "gpus", "priority", "job_name"].map(|field| &job[field]))
    };
    assert_eq!(asked(""), json!([7200.0, 2, 3, "true"]));
    assert_eq!(asked("--profile quick"), json!([300.0, 1, 3, "mine"]));
    assert_eq!(asked("--profile quick --time 1h --priority 0"), json!([3600.0, 1, 0, "mine"]));
    assert_eq!(asked("--no-time --gpu-ids 1"), json!([null, 1, 3, "true"]));
    assert_eq!(asked("--no-defaults"), json!([null, 1, 0, "true"]));
    lab.run("submit --profile quik -- true").exits(2).says("no profile `quik`").says("there are quick");
}

#[test]
fn a_dry_run_says_where_each_value_came_from_and_shows_no_secret() {
    let lab = in_checkout("snapshot = true\n\npartition = 'gpu'\n");
    lab.write(USER_FILE, "env = { TOKEN = 'hunter2' }");
    let file = lab.path("work/gpudibs.toml").display().to_string();
    let ran = lab.run("submit --dry-run --time 1h -- true").ok().prints("would start");
    let ran =
        ran.says("time = 1h, from the command line").says(&format!("snapshot = true, from {file}, line 1"));
    let ran = ran.says("line 3; it has no meaning in this pool").says("env = TOKEN, from");
    let options = lab.json("submit --dry-run --sweep n=1,2 -- echo {n}")["options"].take();
    assert_eq!(
        options[1],
        json!({"option": "partition", "values": ["gpu"], "from": format!("{file}, line 3"), "applies": false})
    );
    assert!(!format!("{}{options}", ran.stderr).contains("hunter2"));
}

#[test]
fn what_runs_text_or_passes_variables_needs_trust_in_the_files_content() {
    let text = "setup = 'echo ran >>$LAB/ran'\nenv = { A = 'project', B = 'project' }\n";
    let lab = in_checkout(text);
    lab.run("submit -- true")
        .exits(2)
        .says("sets env, setup, and you have not trusted")
        .says("gpudibs trust");
    lab.write("work/jobs.txt", "true");
    lab.run("batch jobs.txt").exits(2).says("have not trusted");
    lab.run("run --no-setup --no-env -- true").ok();
    assert_eq!(lab.read("ran"), "");

    lab.shell("cd deep; gpudibs trust").ok().prints("line 1: setup echo ran");
    lab.run("run --env B=mine --cmd 'echo $A $B'").ok().prints("project mine");
    lab.run(&format!("run --snapshot -- {GPUDIBS} run -- printenv A")).ok().prints("project");
    lab.shell("cp -r . ../clone; cd ../clone; gpudibs submit -- true").exits(2).says("have not trusted");
    lab.write("work/gpudibs.toml", text.replace("ran >", "evil >"));
    lab.run("submit -- true").exits(2).says("have not trusted");
    lab.write("work/gpudibs.toml", text);
    lab.run("trust --revoke").ok();
    lab.run("submit -- true").exits(2);
    assert_eq!(lab.read("ran"), "ran\n".repeat(3));
}

#[test]
fn a_host_needs_trust_where_it_could_be_sent_the_code() {
    let mut lab = in_checkout("hosts = ['a']");
    lab.run("submit --dry-run -- true").ok();
    lab.set("hosts = [{name = 'far', shared = false, transport = 'ssh', enabled = false}]");
    lab.run("submit --dry-run -- true").exits(2).says("sets hosts");
}

#[test]
fn a_projects_paths_start_from_its_folder_and_one_activation_replaces_another() {
    let lab = in_checkout("venv = '.venv'\n[profiles.bare]\nvenv = false\n");
    lab.write(USER_FILE, "conda = 'missing'");
    lab.write("work/.venv/bin/python", "");
    lab.write("work/.venv/bin/activate", format!("export VIRTUAL_ENV={}", lab.path("work/.venv").display()));
    lab.run("trust").ok();
    lab.shell("cd deep; gpudibs run -- printenv VIRTUAL_ENV").ok().prints("work/.venv");
    lab.run("run --profile bare --no-conda -- printenv VIRTUAL_ENV").exits(1);
}

#[test]
fn only_the_workdirs_own_checkout_is_searched() {
    let lab = in_checkout("time = '1h'");
    lab.write("gpudibs.toml", "time = '2h'");
    lab.make_folder("plain", 0o755);
    let limit = |workdir| {
        lab.json(&format!("submit --hold --workdir {workdir} -- true"))["time_limit_seconds"].take()
    };
    assert_eq!(["deep", "../plain", ".."].map(limit), [json!(3600.0), json!(null), json!(7200.0)]);
}

#[test]
fn a_default_that_makes_no_sense_for_a_job_is_left_out() {
    let lab = in_checkout("max_running = 1\nshare = 4\nhold = true\n");
    lab.run("submit --now --gpus 0 -- true").ok();
    lab.run("submit --sweep n=1,2 -- echo {n}").ok();
    assert_eq!(lab.show("last")["share_mb"], 4096);
    assert_has(lab.file(lab.show("last")["job_id"].as_str().unwrap(), "job.json"), "\"max_running\": 1");
}

#[test]
fn a_job_file_gets_the_defaults_and_one_that_has_the_name_gives_none() {
    let lab = in_checkout("time = '1h'\n[profiles.long]\ntime = '9h'\n");
    let entry = |name, more| format!("[[jobs]]\nname = '{name}'\ncommand = 'true'\n{more}\n");
    let jobs = entry("a", "") + &entry("b", "profile = 'long'") + &entry("c", "time = false");
    lab.write("work/jobs.toml", format!("[defaults]\nhold = true\n{jobs}"));
    let listed = lab.json("batch jobs.toml")["jobs"].take();
    assert_eq!(
        [0, 1, 2].map(|at| listed[at]["time_limit_seconds"].as_f64()),
        [Some(3600.0), Some(32_400.0), None]
    );
    lab.write("work/gpudibs.toml", lab.read("work/jobs.toml"));
    assert_eq!(lab.json("submit -- true")["held"], false);
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    let lab = in_checkout("");
    for (text, cause) in [
        ("tiem = '1h'", "did you mean `time`"),
        ("time = 90", "90 is unclear"),
        ("pool = '/nfs'", "cannot choose the pool"),
        ("command = 'x'", "the command has no default"),
        ("profiles.big = 3", "a profile is a table"),
        ("time = '1h", "gpudibs.toml"),
    ] {
        lab.write("work/gpudibs.toml", format!("gpus = 1\n{text}"));
        let ran = lab.run("submit --json -- true").exits(2).says("gpudibs.toml, line 2: ").says(cause);
        assert_eq!(ran.json()["error"]["code"], "bad_settings");
    }
    lab.write(USER_FILE, "tiem = '1h'\ngpu_model = 'sim'");
    lab.write("work/gpudibs.toml", "");
    assert_eq!(
        lab.run("submit -- true").ok().says("did you mean `time`").stderr.matches("warning").count(),
        1
    );
}
