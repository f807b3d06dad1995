//! Sweeps, tables and lists as people write them.

use crate::harness::*;

/// The commands of the jobs that a submit with these arguments makes, one a line.
fn commands(lab: &Lab, arguments: &str) -> String {
    let jobs = lab.json(&format!("submit --hold {arguments}"))["jobs"].take();
    Vec::from_iter(
        jobs.as_array().unwrap().iter().map(|job| job["command"].as_str().unwrap().replace('\'', "")),
    )
    .join("\n")
}

#[test]
fn a_table_is_read_as_it_was_meant_or_refused_with_its_line() {
    let lab = Lab::with_one_gpu();
    for (table, jobs) in [
        (",a,b\n0,5,6\n1,7,8\n", "echo 5 6\necho 7 8"),
        ("| a | b |\n|:--|---|\n| 5 | 6 |\n", "echo 5 6"),
        ("# tried, and good\na;b\n5;6\n#100000;8\n", "echo 5 6"),
        ("A,B\n5,6\n", "echo 5 6"),
        ("a,b\nmax,1\nmean,2\nsum,3\n", "echo max 1\necho mean 2\necho sum 3"),
        ("a,b\nauto,none\n1,2\n", "echo auto none\necho 1 2"),
    ] {
        lab.write("work/t.csv", table);
        assert_eq!(commands(&lab, "--table t.csv -- echo {a} {b}"), jobs);
    }
    let submit = |table: &[u8]| {
        lab.write("work/t.csv", table);
        lab.run("submit --dry-run --table t.csv -- echo {a} {b}")
    };
    submit(b"a,b\nx,1\ny,\n").ok().says("line 3: the value of b is empty");
    for (table, why) in [
        ("a,b\nms,MB\n1,2\n", "line 2: this row seems to be no job: it has words"),
        ("a,b\nx,1\ny,3\nSum,4\n", "line 4: this row seems to be no job: it sums up"),
        ("a;b\n0,5;2\n", "decimal comma"),
        ("a,A\n1,2\n", "two keys"),
        ("PK\x03\x04\0", "save it as CSV"),
        (&format!("a\n{}", "1\n".repeat(200_000)), "more than 100000 jobs"),
        (&Vec::from_iter((0..100_000).map(|n| format!("k{n}"))).join(","), "1000 columns at most"),
    ] {
        submit(table.as_bytes()).exits(2).says(why);
    }
}

#[test]
fn a_field_arrives_as_its_file_spells_it() {
    let lab = Lab::with_one_gpu();
    lab.write(
        "work/c.json",
        r#"{"a": 0.0012345678901234567890, "b": {"c": 98765432109876543210}, "d": -Infinity}"#,
    );
    lab.write("work/c.yaml", "base: &base\n  c: 010\n  e: 1\na: 1.0e-4\nb:\n  <<: *base\n  e: 2\n");
    assert_eq!(
        commands(&lab, "--each f=c.json -- echo {f.a} {f.b.c}"),
        "echo 0.0012345678901234567890 98765432109876543210"
    );
    assert_eq!(commands(&lab, "--each f=c.yaml -- echo {f.a} {f.b.c} {f.b.e}"), "echo 1.0e-4 010 2");
}

#[test]
fn a_key_is_filled_in_wherever_it_stands_or_is_refused() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let id = lab.submit("--sweep h=b --host {h} --setup 'x={h}; export x'", "echo $x");
    assert_eq!((lab.wait(&id)["host"].as_str(), lab.file(&id, "stdout.log").as_str()), (Some("b"), "b\n"));
    assert_eq!(commands(&lab, "--sweep 'x=[1,2],0..10..10' -- echo {x}"), "echo [1,2]\necho 0\necho 10");
    for (arguments, why) in [
        ("--sweep lr=1 --cmd 'echo \"${lr}\"'", "write {lr}, or $GPUDIBS_PARAM_LR"),
        ("--sweep lr=1 --batch run-{lr} -- echo {lr}", "cannot be filled in for --batch"),
        ("--sweep 'x=a; touch X' -- bash -euo pipefail -c 'echo {x}'", "cannot go into shell text"),
        ("--sweep x=0.1..0.5 -- echo {x}", "list the values"),
        ("--sweep 'x=range(1,4)' -- echo {x}", "as in 1..3"),
    ] {
        lab.run(&format!("submit {arguments}")).exits(2).says(why);
    }
    lab.run("submit --dry-run --sweep lr=1 --cmd '. ./settings; echo {lr} $lr'").ok();
    lab.run(r#"submit --dry-run --sweep lr=1 --cmd "echo {lr} 'dir=\${lr}'""#).ok();
}

#[test]
fn a_list_of_commands_is_a_job_file() {
    let lab = Lab::with_one_gpu();
    lab.write("work/list.txt", "A=1 echo one >>$LAB/ran\n# not yet\n\necho two \\\n  >>$LAB/ran\n");
    assert_eq!(lab.run("batch list.txt").ok().stdout.lines().count(), 2);
    lab.write("work/list.txt", format!("echo three >>$LAB/ran\n{}", lab.read("work/list.txt")));
    lab.run("batch list.txt").ok();
    lab.run("wait --batch list").ok();
    assert_eq!(lab.read("ran"), "one\ntwo\nthree\n");
    lab.write("work/jobs.yaml", "jobs:\n- name: a");
    lab.run("batch jobs.yaml").exits(2).says("neither TOML nor a list");
    for (list, why) in [
        ("cd runs\npython t.py\n".into(), "line 1: each line is a job of its own"),
        ("true\n".repeat(100_001), "more than 100000 jobs"),
        (format!("echo {}", "x".repeat(200_000)), "the limit is 127 KB"),
    ] {
        lab.write("work/list.txt", list);
        lab.run("batch list.txt").exits(2).says(why);
    }
}

#[test]
fn a_hostfile_of_mpi_is_read_and_an_inventory_of_ansible_is_named() {
    let read = |text| gpudibs_pool::hosts::parse_list(text, "hosts".as_ref());
    assert_eq!(read("x slots=4\ny\tslots=1 max_slots=2\n").unwrap(), ["x", "y"]);
    assert_has(read("[gpus]\nx\n").unwrap_err(), "ansible -i hosts all --list-hosts");
}

#[test]
fn small_slips_get_the_right_advice_and_times_are_local() {
    let lab = Lab::with_one_gpu();
    lab.run("run 'python a.py x=1'").exits(127).says("give shell text with --cmd");
    assert!(!lab.run("refrence").exits(2).stderr.contains("reference"));
    lab.command("show last").env("TZ", "JST-9").run().ok().prints(" JST, ");
}
