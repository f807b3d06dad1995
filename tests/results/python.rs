//! Snapshots of real Python projects: uv, `pip install -e`, and Hydra.

use serde_json::json;

use crate::harness::*;

/// Shell text in `work/`, with the real tools on the PATH.
fn with_tools(lab: &Lab, text: &str) -> Ran {
    lab.shell(&format!("export PATH=$PATH:{PYTHON_BIN} UV_OFFLINE=1 UV_PYTHON={PYTHON_BIN}/python; {text}"))
}

#[test]
fn an_editable_install_is_imported_from_the_snapshot_in_each_layout() {
    for (folder, packages) in [
        ("src/pkg", "packages.find.where = ['src']"),
        ("pkg", "packages = ['pkg']"),
        ("lib", "packages = ['pkg']\npackage-dir.pkg = 'lib'"),
    ] {
        let lab = Lab::with_one_gpu();
        lab.write("work/pyproject.toml", format!("[project]\nname = 'pkg'\nversion = '1'\nscripts.train = 'pkg:main'\n[tool.setuptools]\n{packages}"));
        let write = |version: &str| {
            lab.write(&format!("work/{folder}/__init__.py"), format!("def main(): print('{version}')"))
        };
        write("submitted");
        with_tools(
            &lab,
            &format!(
                "{PYTHON_BIN}/python -m venv --system-site-packages --without-pip ../env; \
            ../env/bin/python -m pip install -q --no-build-isolation --no-index --no-deps -e ."
            ),
        )
        .ok();
        let ids = [
            "--venv ../env -- train",
            "-- $LAB/env/bin/train",
            "--cmd '. $LAB/env/bin/activate; cd /; train'",
        ]
        .map(|how| {
            lab.shell(&format!(
                "gpudibs submit --hold --snapshot {}",
                how.replace("$LAB", lab.root().to_str().unwrap())
            ))
            .ok()
            .says("for an editable install")
            .stdout
        });
        write("edited later");
        lab.run("release --status queued").ok();
        for id in ids.iter().map(|id| id.trim()) {
            lab.wait(id);
            assert_eq!(lab.file(id, "stdout.log"), "submitted\n", "{folder}: {}", lab.file(id, "stderr.log"));
        }
        lab.run("submit --snapshot --setup 'pip install -e .' -- train")
            .exits(2)
            .says("would point your environment at the copy");
    }
}

#[test]
fn over_ssh_a_uv_projects_sweep_keeps_its_code_its_numbers_and_its_checkpoints() {
    let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2])]).over_ssh("");
    with_tools(
        &lab,
        "uv init -q --package --name pkg --build-backend uv --no-pin-python --vcs git --author-from none",
    )
    .ok();
    let write = |factor: u32| {
        lab.write("work/src/pkg/__init__.py", format!("FACTOR = {factor}  # {}", "x".repeat(factor as usize)))
    };
    write(10);
    lab.write("work/train.py", "import json, os, pathlib, sys, pkg\nout = pathlib.Path(os.environ['GPUDIBS_OUTPUT'])\n\
        (out / 'model.pt').write_text(sys.argv[1])\n(out / 'metrics.json').write_text(json.dumps({'score': pkg.FACTOR * int(sys.argv[1])}))");
    with_tools(&lab, "uv sync -q").ok();
    lab.commit();
    with_tools(&lab, "gpudibs submit --hold --snapshot --sweep n=1..24 -- uv run python $PWD/train.py {n}")
        .ok()
        .says("work/src leads into the snapshot");
    with_tools(&lab, "gpudibs submit --name report --gpus 0 --after-ok train --cmd 'uv sync -q; gpudibs results train --csv | wc -l'").ok();
    write(99);
    lab.run("release --batch train").ok();
    assert_eq!(lab.wait("report")["status"], "completed");
    assert_eq!(lab.run("logs report").ok().stdout, "25\n");
    let rows = lab.json("results train")["jobs"].take();
    lab.run("prune --older-than 0s").ok().prints("kept the results that exist nowhere else: 48 files");
    for (n, row) in (1..=24).zip(rows.as_array().unwrap()) {
        assert_eq!(
            (&row["params"], &row["metrics"]),
            (&json!({"n": n.to_string()}), &json!({"score": 10 * n}))
        );
        assert_eq!(lab.file(row["job_id"].as_str().unwrap(), "output/model.pt"), n.to_string());
    }
    assert_eq!(lab.shell(".venv/bin/python -c 'import pkg; print(pkg.FACTOR)'").ok().stdout, "99\n");
}

#[test]
fn hydra_writes_each_job_of_a_sweep_into_its_own_folder() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    lab.write("work/train.py", "import hydra, json\n@hydra.main(version_base=None)\ndef main(c):\n  \
        json.dump({'lr': c.lr}, open(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir + '/metrics.json', 'w'))\nmain()");
    lab.run(&format!(
        "submit --sweep lr=1,2 -- {PYTHON_BIN}/python train.py +lr={{lr}} hydra.run.dir={{gpudibs.output}}"
    ))
    .ok();
    lab.run("wait train").ok();
    lab.run("results train --csv").ok().prints(",1,completed,1\n").prints(",2,completed,2\n");
}

#[test]
fn a_sync_deep_in_a_job_spares_the_users_venv_and_no_job_may_bypass_the_copy() {
    let lab = Lab::with_one_gpu();
    with_tools(&lab, "uv init -q --package --name pkg --build-backend uv --no-pin-python --vcs git --author-from none; uv sync -q").ok();
    lab.write("work/build", "uv -q sync && uv run python -c 'import pkg; print(pkg.__file__)'");
    with_tools(&lab, "gpudibs run --snapshot -- sh build").ok().prints("/snapshots/");
    assert_eq!(
        lab.shell("cat .venv/lib/*/site-packages/pkg.pth").ok().stdout.trim(),
        lab.path("work/src").to_str().unwrap()
    );

    let run = |text: &str| {
        with_tools(
            &lab,
            &format!("gpudibs run --snapshot --cmd '{text} -c \"import pkg; print(pkg.__file__)\"'"),
        )
    };
    for bypass in ["export PYTHONPATH=$PWD; uv run python", ".venv/bin/python -I"] {
        run(bypass).exits(125).says("would import your editable install from the checkout");
    }
    for text in ["PYTHONPATH=src .venv/bin/python", "PYTHONPATH=.:$PYTHONPATH .venv/bin/python"] {
        run(text).ok().prints("/snapshots/");
    }
}
