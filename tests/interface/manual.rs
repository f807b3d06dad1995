//! The manual is true: its examples run, its settings are read, and its links and messages exist.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::*;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
/// These need more than plain hosts, and have tests of their own.
const SPECIAL: [&str; 6] =
    ["hardware.md", "slurm.md", "unshared.md", "environments.md", "commands.md", "tutorial.md"];

fn read(page: &str) -> String {
    fs::read_to_string(Path::new(CHECKOUT).join(page)).unwrap()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn pages() -> Vec<String> {
    let names = files_in(&Path::new(CHECKOUT).join("docs")).into_iter();
    let names = names.map(|path| format!("docs/{}", path.file_name().unwrap().display()));
    names.filter(|name| name.ends_with(".md")).chain(["README.md".into()]).collect()
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = read(page);
    text.split(&format!("```{language}\n"))
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap().into())
        .collect()
}

fn examples(page: &str) -> Vec<String> {
    let text = read(page);
    let lines =
        text.split("```").skip(1).step_by(2).flat_map(str::lines).map(|line| line.trim_start_matches("$ "));
    // These need a job that runs, and have tests of their own.
    let is_for_a_running_job = |line: &str| {
        ["exec", "forward", "show"].iter().any(|verb| line.starts_with(&format!("gpudibs {verb} train ")))
    };
    lines.filter(|line| line.starts_with("gpudibs ") && !is_for_a_running_job(line)).map(Into::into).collect()
}

fn plain_hosts() -> Lab {
    let names = Vec::from_iter((1..=16).map(|number| format!("gpu{number:02}")).chain(["bigbox".into()]));
    let lab = Lab::new(&Vec::from_iter(names.iter().map(|name| (name.as_str(), &[48; 4][..]))));
    lab.write("pool/hosts.txt", "gpu[01-04]");
    lab.write("nfs/gpudibs/pool.toml", lab.read("pool/pool.toml"));
    lab.write("work/machines.txt", "gpu01");
    lab.write("home/.ssh/config", "Host gpu02");
    lab
}

/// Types each example of the page. It must succeed, and so must the jobs that it submits. The user's own
/// programs are stand-ins, and the ids that a page makes up become real ones.
fn run_examples(lab: &Lab, page: &str) -> usize {
    for name in ["python", "torchrun", "accelerate", "make", "nvidia-smi", "jupyter"] {
        for folder in ["bin", "far-bin"] {
            lab.write(&format!("{folder}/{name}"), "#!/bin/sh");
        }
    }
    for name in ["train.sh", "tidy.sh", "job.sbatch"] {
        lab.write(&format!("work/{name}"), "#!/bin/sh");
    }
    let job = lab.submit("", "true");
    let (mut last_line, group) = (String::new(), lab.program("id").arg("-gn").run().stdout);
    let path = [Path::new(GPUDIBS).parent().unwrap(), &lab.path("bin"), Path::new(SYSTEM_PATH)];
    for example in examples(page) {
        let line = example
            .replace("/nfs", "$LAB/nfs")
            .replace("--group lab", &format!("--group {}", group.trim()))
            .replace("logs 9f3c", &format!("logs {}", &job[job.len() - 8..]))
            .replace("unbook 3fa1", &format!("unbook {last_line}"));
        // On a terminal, for `shell`.
        let mut script = lab.program("script");
        script.args(["-qec", &format!("SHELL=/bin/true; {line}"), "/dev/null"]).env("SHELL", "/bin/bash");
        script.env("PATH", path.map(|it| it.display().to_string()).join(":")).env("WANDB_API_KEY", "key");
        let ran = script.run();
        assert_eq!(ran.code, Some(0), "{page}: {line}\n{}", ran.stdout);
        if line.starts_with("gpudibs book ") {
            last_line = ran.stdout.trim().rsplit('\n').next().unwrap().into();
        }
        lab.run("wait --timeout 90s --status queued,starting,running");
    }
    let jobs = lab.json("ls --all")["jobs"].take();
    assert!(jobs.as_array().unwrap().iter().all(|job| job["status"] == "completed"), "{page}: {jobs:#}");
    examples(page).len()
}

#[test]
fn the_examples_run() {
    let pages = pages().into_iter().filter(|page| SPECIAL.iter().all(|name| !page.ends_with(name)));
    let count: usize =
        pages.filter(|page| !examples(page).is_empty()).map(|page| run_examples(&plain_hosts(), &page)).sum();
    assert!(count > 25, "{count}");
}

#[test]
fn the_tutorial_runs_on_the_simulated_pool_and_prints_its_table() {
    let (lab, page) = (Lab::with_one_gpu(), "docs/tutorial.md");
    let typed = lab.write("typed", format!("set -e\n{}echo the end", blocks(page, "sh").concat()));
    let mut demo = lab.program(Path::new(CHECKOUT).join("examples/demo"));
    demo.arg("--shell-only").env("GPUDIBS_BIN", Path::new(GPUDIBS).parent().unwrap()).env("SHELL", "bash");
    let ran = demo.stdin(fs::File::open(typed).unwrap()).run().ok();
    ran.prints("epoch 19: loss").prints("it failed").prints(&blocks(page, "text")[0]).prints("the end");
}

#[test]
fn the_examples_run_without_the_disk() {
    let lab = Lab::new(&[("rented", &[24])]).over_ssh("").with_unshared(&["rented"], "");
    assert!(run_examples(&lab, "docs/unshared.md") > 0);
}

mod the_examples_run {
    use super::*;

    #[test]
    fn on_slurm() {
        let lab = Lab::on_slurm("PartitionName=gpu Nodes=ALL");
        lab.write(
            "work/runs/a/config.json",
            json!({"distributed": {"tp_size": 2, "dp_size": 4}}).to_string(),
        );
        assert!(run_examples(&lab, "docs/slurm.md") > 0);
    }
}

mod conda {
    use super::*;

    #[test]
    fn the_examples_of_environments_run() {
        let lab = plain_hosts();
        lab.write("bin/module", "#!/bin/sh");
        lab.write("work/.venv/bin/python", "#!/bin/sh");
        lab.write("work/.venv/bin/activate", "VIRTUAL_ENV=$PWD/.venv");
        lab.write("home/micromamba/envs/torch/conda-meta/history", "");
        std::os::unix::fs::symlink(
            concat!(env!("CARGO_TARGET_TMPDIR"), "/conda/bin/micromamba"),
            lab.path("bin/micromamba"),
        )
        .unwrap();
        assert!(run_examples(&lab, "docs/environments.md") > 0);
    }
}

#[test]
fn the_reference_is_what_the_program_writes_and_its_examples_are_understood() {
    let lab = Lab::with_one_gpu();
    let written = lab.run("reference").ok().stdout;
    assert!(written == read("docs/commands.md"), "run: cargo run -- reference >docs/commands.md");
    for example in examples("docs/commands.md").iter().filter(|example| {
        ![" init ", "completions", " trust", " schema", " skill"].iter().any(|verb| example.contains(verb))
    }) {
        // Only a line that has been parsed gets as far as looking for the pool.
        lab.run(&example.replacen("gpudibs", "--pool /nowhere", 1)).says("/nowhere is not a pool");
    }
}

/// Each block of TOML, after the name that `gpudibs schema` has for its kind of file.
pub fn toml_examples() -> Vec<(&'static str, String)> {
    let file_of = |text: &str| match text {
        _ if text.contains("[[jobs]]") => "job-file",
        _ if text.starts_with("on_end") => "config.toml",
        _ if text.contains("[profiles.") => "gpudibs.toml",
        _ => "pool.toml",
    };
    pages().iter().flat_map(|page| blocks(page, "toml")).map(|text| (file_of(&text), text)).collect()
}

#[test]
fn the_settings_and_job_files_are_read_without_a_warning() {
    for (file, text) in toml_examples() {
        let lab = plain_hosts();
        let (path, command) = match file {
            "job-file" => ("work/jobs.toml", "batch --check jobs.toml"),
            "config.toml" => ("home/.config/gpudibs/config.toml", "submit --dry-run -- true"),
            "gpudibs.toml" => ("work/gpudibs.toml", "trust"),
            _ => ("pool/pool.toml", "locks"),
        };
        lab.write(path, &text);
        assert!(!lab.run(command).ok().stderr.contains("warning"), "{text}");
    }
    assert!(toml_examples().len() > 5);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches(['#', ' '])
            .chars()
            .filter(|c| c.is_alphanumeric() || " -".contains(*c));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    for page in pages() {
        let text = read(&page);
        for link in text
            .split("](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .filter(|it| !it.contains("://"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let page_path = Path::new(CHECKOUT).join(&page);
            let target =
                fs::read_to_string(if file.is_empty() { page_path } else { page_path.with_file_name(file) });
            let has_heading = |text: String| {
                heading.is_empty()
                    || text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(target.is_ok_and(has_heading), "{page}: {link}");
        }
    }
}

#[test]
fn every_message_that_trouble_shooting_quotes_is_in_the_program() {
    let folders = [
        "src",
        "client/src",
        "process/src",
        "protocol/src",
        "queue/src",
        "slurm/src",
        "remote/src",
        "jobs/src",
        "locks/src",
        "pool/src",
        "policy/src",
    ];
    let files = folders.iter().flat_map(|folder| files_in(&Path::new(CHECKOUT).join(folder)));
    let source = String::from_iter(files.map(|path| fs::read_to_string(path).unwrap()));
    let page = read("docs/troubleshooting.md");
    let cells = page.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    let parts = Vec::from_iter(
        cells.flat_map(|cell| cell.split('`').step_by(2)).flat_map(|message| message.split('…')),
    );
    let unknown = Vec::from_iter(parts.iter().filter(|part| !source.contains(part.trim())));
    assert!(unknown.is_empty() && parts.len() > 30, "{unknown:#?}");
}
