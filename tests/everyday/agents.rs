//! The job object, `schema` and `skill`.

use std::collections::BTreeSet;
use std::io::BufReader;

use serde_json::{Value, json};

use crate::harness::*;

/// What the program says of itself, and which of that has been put to the test.
struct Schemas {
    all: Value,
    used: BTreeSet<String>,
}

impl Schemas {
    fn of(lab: &Lab) -> Schemas {
        Schemas { all: lab.run("schema").ok().json(), used: BTreeSet::new() }
    }

    fn check(&mut self, name: &str, value: &Value) -> Result<(), String> {
        let (mut compiled, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
        compiler.enable_format_assertions();
        compiler.add_resource("urn:schema", self.all[name].clone()).unwrap();
        let index = compiler.compile("urn:schema", &mut compiled).unwrap();
        self.used.insert(name.into());
        compiled.validate(value, index).map_err(|error| format!("{error:#}\n{value:#}"))
    }

    #[track_caller]
    fn hold(&mut self, name: &str, value: &Value) {
        self.check(name, value).unwrap_or_else(|why| panic!("{name}: {why}"));
    }
}

#[test]
fn real_output_and_the_manuals_files_fit_their_schemas() {
    let lab = Lab::new(&[("a", &[24; 4])]);
    let mut schemas = Schemas::of(&lab);
    lab.occupy("a", 3);
    lab.write("work/gpudibs.toml", "grace = '1s'\n[profiles.p]\nsetup = 'true'");
    lab.write("work/jobs.txt", "true");
    lab.write("bin/crontab", "#!/bin/sh");
    let running = lab.hold("--share 4 --time 1h");
    lab.submit(
        "--name grid --sweep n=1,2",
        r#"echo '{"a": {n}, "b": NaN, "c": "x", "d": 0.5}' >$GPUDIBS_OUTPUT/metrics.json"#,
    );
    for (name, command) in [
        ("jobs", "wait --batch grid"),
        ("job", &format!("show --processes {running}")),
        ("job", &format!("submit --after-ok {running} --key k -- true")),
        ("job", "run --cmd 'exit 3'"),
        ("ls", "ls"),
        ("error", "show nothing"),
        ("dry-run", "submit --dry-run -- true"),
        ("dry-run", "submit --dry-run --gpus 4 -- true"),
        ("batch-dry-run", "submit --dry-run --sweep n=1..9 -- echo {n}"),
        ("batch-check", "batch --check jobs.txt"),
        ("results", "results grid"),
        ("results", "results grid --mean-over n"),
        ("harvest", "harvest grid --to out"),
        ("book", "book --for 1h"),
        ("bookings", "bookings"),
        ("gpus", "gpus"),
        ("usage", "usage"),
        ("advise", "advise"),
        ("init", "init ../pool"),
        ("doctor", "doctor"),
        ("locks", "locks"),
        ("clean-locks", "clean-locks"),
        ("end-rest", "end-rest"),
        ("prune", "prune --older-than 0s"),
        ("trust", "trust"),
    ] {
        schemas.hold(name, &lab.run(&format!("--json {command}")).json());
    }
    schemas.hold("autostart", &lab.shell("gpudibs autostart --json").json());
    let mut forward = lab.command(&format!("forward --json {running} 80")).spawn().unwrap();
    let printed = serde_json::Deserializer::from_reader(BufReader::new(forward.stdout.take().unwrap()));
    schemas.hold("forward", &printed.into_iter().next().unwrap().unwrap());
    forward.kill().and_then(|()| forward.wait()).unwrap();
    schemas.hold("probe", &serde_json::from_str(&lab.read("gpus/a.json")).unwrap());
    for (file, text) in crate::interface::manual::toml_examples() {
        schemas.hold(file, &json!(text.parse::<toml::Table>().unwrap()));
    }
    assert_eq!(Vec::from_iter(&schemas.used), Vec::from_iter(schemas.all.as_object().unwrap().keys()));

    let mut job = lab.show(&running);
    job["status"] = "dozing".into();
    assert!(schemas.check("job", &job).is_err() && schemas.check("job", &json!({})).is_err());
    assert!(schemas.check("gpudibs.toml", &json!({"pool": "/nfs"})).is_err());
    assert!(schemas.check("pool.toml", &json!({"jobs": {"kill_grace": 3}})).is_err());
    assert_eq!(lab.run("schema job").ok().json(), schemas.all["job"]);
}

#[test]
fn on_slurm_the_output_fits_too() {
    let lab = Lab::on_slurm("");
    let mut schemas = Schemas::of(&lab);
    for (name, command) in
        [("job", "run --mem 1G -- true"), ("dry-run", "submit --dry-run -- true"), ("gpus", "gpus")]
    {
        schemas.hold(name, &lab.json(command));
    }
}

#[test]
fn the_job_object_has_what_was_asked_for() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let (first, many) =
        (lab.submit("--hold", "true"), lab.submit("--hold --name many --sweep n=1..20", "echo {n}"));
    let job = lab.json(&format!(
        "submit --gpus 2 --cpus 1 --mem 1G --time 1m --artifact out/* --after-any {first} -- true"
    ));
    let fields = ["node_count", "gpus", "cpus", "mem_mb", "time_limit_seconds", "artifacts", "dependencies"];
    let expected = json!([1, 2, 1, 1024, 60.0, ["out/*"], [{"job_id": first, "must_complete": false}]]);
    assert_eq!(json!(fields.map(|field| &job[field])), expected);
    let dependencies = lab.show(&lab.submit("--after-ok many", "true"))["dependencies"].take();
    assert_eq!(dependencies.as_array().unwrap().len(), many.lines().count());
}

#[test]
fn the_skill_is_one_page_and_its_commands_run() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    let skill = lab.run("skill").ok().prints("---\nname: gpudibs\ndescription: ").stdout;
    lab.write("bin/python", "#!/bin/sh\n[ \"$*\" != train.py ] || exec sleep 600\necho '{\"loss\": 1}' >$GPUDIBS_OUTPUT/metrics.json");
    lab.write("bin/nvidia-smi", "#!/bin/sh");
    let blocks = skill.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let commands = Vec::from_iter(blocks.flat_map(str::lines));
    commands.iter().for_each(|command| drop(lab.shell(command).ok()));
    assert!(commands.len() > 8 && skill.lines().count() < 66);
    assert_eq!(lab.json("results --batch lr")["jobs"][1]["metrics"]["loss"], 1);
    for mentioned in skill.split('`').skip(1).step_by(2).filter(|text| text.starts_with("gpudibs retry")) {
        lab.run(&mentioned.replace("gpudibs ", "")).exits(2).says("there is no job `JOB`");
    }
}
