//! Real Python venvs.

use crate::harness::*;

const PREFIX: &str = "-- python -c 'import sys; print(sys.prefix)'";

fn lab_with_venv() -> Lab {
    let lab = Lab::with_one_gpu();
    lab.program("python3").args(["-m", "venv", "--without-pip", "my env"]).run().ok();
    lab
}

#[test]
fn a_venv_is_activated_by_its_folder_or_its_script() {
    let lab = lab_with_venv();
    for option in [
        "--venv 'my env'",
        "--venv 'my env/bin/activate'",
        "--venv-activate 'my env/bin/activate'",
        "--clean-env --venv 'my env/'",
    ] {
        assert_eq!(
            lab.run(&format!("run {option} {PREFIX}")).ok().stdout.trim(),
            lab.path("work/my env").to_str().unwrap()
        );
    }
}

#[test]
fn a_missing_or_moved_venv_fails_the_job_even_inside_another_venv() {
    let lab = lab_with_venv();
    lab.program("python3").args(["-m", "venv", "--without-pip", "old"]).run().ok();
    std::fs::rename(lab.path("work/old"), lab.path("work/moved")).unwrap();
    for venv in ["missing", "moved"] {
        let mut run = lab.command(&format!("run --venv {venv} -- echo ran"));
        assert_eq!(
            run.env("VIRTUAL_ENV", lab.path("work/my env"))
                .run()
                .exits(125)
                .says("cannot activate the venv")
                .stdout,
            ""
        );
    }
}
