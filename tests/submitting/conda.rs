//! Real conda, mamba and micromamba, from the installation that `scripts/test` makes.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::harness::*;

const REPORT: &str = "--cmd 'echo $CONDA_PREFIX $HOOKED $CUDA_VISIBLE_DEVICES; tool'";

fn installation() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("conda")
}

/// Makes an environment with that program. Its activation script is as careless as real ones.
fn create(lab: &Lab, program: &Path, prefix: &str) -> String {
    lab.program(program)
        .args(["create", "--yes", "--quiet", "--offline", "--prefix"])
        .arg(lab.path(prefix))
        .run()
        .ok();
    lab.write(
        &format!("{prefix}/etc/conda/activate.d/hook.sh"),
        "export HOOKED=yes$UNSET$1 CUDA_VISIBLE_DEVICES=7\n[[ -z yes ]]\n",
    );
    lab.write(&format!("{prefix}/bin/tool"), "#!/bin/sh\necho from the environment\n");
    format!("{} yes 0\nfrom the environment\n", lab.path(prefix).display())
}

#[test]
fn each_program_activates_by_name_and_by_prefix_and_a_missing_name_fails_the_job() {
    for name in ["conda", "mamba", "micromamba"] {
        let (lab, program) = (Lab::with_one_gpu(), installation().join("bin").join(name));
        let expected = create(&lab, &program, "home/.conda/envs/torch");
        let run = |options: &str| {
            lab.command(&format!("run {options} {REPORT}")).env("GPUDIBS_CONDA", &program).run()
        };
        for options in [
            "--conda torch",
            "--conda ../home/.conda/envs/torch",
            "--conda-activate 'conda run -n torch true'",
        ] {
            assert_eq!(run(options).ok().stdout, expected, "{name} {options}");
        }
        assert_eq!(
            run("--conda troch")
                .exits(125)
                .says("did not start: there is no conda environment named troch")
                .stdout,
            ""
        );
        assert_eq!(run("--conda /tmp").exits(125).says("there is no conda environment at /tmp").stdout, "");
    }
}

#[test]
fn conda_is_found_by_the_pools_setting_or_after_the_setup_text() {
    let mut lab = Lab::with_one_gpu();
    let program = installation().join("bin/conda");
    lab.write(
        "home/.condarc",
        format!("envs_dirs: [{}]\nregister_envs: false\n", lab.path("elsewhere").display()),
    );
    let expected = create(&lab, &program, "elsewhere/torch");
    let setup = format!("--setup '. {}/etc/profile.d/conda.sh'", installation().display());
    assert_eq!(lab.run(&format!("run {setup} --conda torch {REPORT}")).ok().stdout, expected);
    lab.set(&format!("jobs.conda = '{}'", program.display()));
    assert_eq!(lab.run(&format!("run --conda torch {REPORT}")).ok().stdout, expected);
}

#[test]
fn an_activation_that_silently_does_nothing_fails_the_job() {
    let lab = Lab::with_one_gpu();
    create(&lab, &installation().join("bin/micromamba"), "home/.conda/envs/torch");
    let ran = lab.command("run --conda torch -- echo ran").env("GPUDIBS_CONDA", "/bin/true").run();
    assert_eq!(ran.exits(125).says("cannot activate the conda environment torch").stdout, "");
}

#[test]
fn over_ssh_a_job_runs_in_conda_on_the_best_card_with_conda_on_no_path() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[80, 80])]).over_ssh("");
    lab.occupy("b", 0);
    symlink(installation(), lab.path("home/miniforge3")).unwrap();
    let python = "import os, sys; print(os.path.realpath(sys.prefix), os.environ['CUDA_VISIBLE_DEVICES'])";
    let id = lab.command("submit --clean-env --conda base -- python -c").arg(python).run().ok().stdout;
    assert_eq!(place(&lab.wait(id.trim())), "b:1");
    assert_eq!(
        lab.file(id.trim(), "stdout.log"),
        format!("{} 1\n", installation().canonicalize().unwrap().display())
    );
    assert_eq!(["status", "exit_code"].map(|name| lab.file(id.trim(), name)), ["completed\n", "0\n"]);
}

#[test]
fn on_a_host_without_the_disk_conda_is_the_hosts_own() {
    let lab = Lab::new(&[("far", &[24])]).over_ssh("").with_unshared(&["far"], "");
    let expected = create(&lab, &installation().join("bin/conda"), "far/.conda/envs/torch");
    symlink(installation(), lab.path("far/miniconda3")).unwrap();
    symlink("/usr/bin/dirname", lab.path("far-bin/dirname")).unwrap();
    for name in ["torch", "~/.conda/envs/torch"] {
        let mut run = lab.command(&format!("run --conda {name} {REPORT}"));
        assert_eq!(run.env("GPUDIBS_CONDA", "/only/here").run().ok().stdout, expected, "{name}");
    }
}
