//! `--cpus` and `--mem` on a lab's own hosts, against this machine's real processors and memory.

use procfs::{Current, Meminfo};

use super::*;

const SHOW_CPUS: &str = "echo $( env -u OMP_NUM_THREADS nproc) ${OMP_NUM_THREADS-unset}";

fn cpus() -> usize {
    gpudibs_locks::capacity::cpus().len()
}

fn pinned_to(lab: &Lab, id: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{}/status", lab.file(id, "pid").trim())).unwrap();
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().into()
}

/// Python that fills so many megabytes, and then goes on with `rest`.
fn filling(mb: u64, rest: &str) -> String {
    format!("/usr/bin/python3 -c 'import mmap, os, time\nballast = b\"x\" * ({mb} << 20)\n{rest}'")
}

#[test]
fn a_job_is_pinned_to_processors_of_its_own_and_waits_until_some_are_unpromised() {
    let lab = Lab::new(&[("a", &[24; 3])]);
    assert_eq!(lab.run(&format!("run --cpus 1 --cmd '{SHOW_CPUS}'")).ok().stdout, "1 1\n");
    assert_eq!(
        lab.run(&format!("run --cpus 1 --env OMP_NUM_THREADS=7 --cmd '{SHOW_CPUS}'")).ok().stdout,
        "1 7\n"
    );
    let unpinned = format!("{} unset\n", cpus());
    assert_eq!(lab.run(&format!("run --cmd '{SHOW_CPUS}'")).ok().stdout, unpinned);
    assert_eq!(lab.run(&format!("run --cpus 1 -- {GPUDIBS} run --cmd '{SHOW_CPUS}'")).ok().stdout, unpinned);

    let (one, rest) = (lab.hold("--cpus 1"), lab.hold(&format!("--gpus 0 --cpus {}", cpus() - 1)));
    assert!(!pinned_to(&lab, &rest).split([',', '-']).any(|cpu| cpu == pinned_to(&lab, &one)));
    lab.run(&format!("show {one}")).ok().prints(&format!("pinned to {}", pinned_to(&lab, &one)));
    let waiting = lab.queue("waiting", "--cpus 1");
    eventually("it says why", || {
        lab.show(&waiting)["reason"].to_string().contains("0 CPUs left that no job has")
    });
    lab.run("run --now -- true").ok();
    lab.run(&format!("cancel {one}")).ok();
    assert_eq!(lab.await_ran(1), "waiting");
}

#[test]
fn memory_is_promised_once_and_only_if_it_is_really_there() {
    let (lab, memory) = (Lab::new(&[("a", &[24; 3])]), Meminfo::current().unwrap());
    let (total_mb, half) = (memory.mem_total >> 20, format!("--mem {}M", (memory.mem_total >> 21) + 1));
    lab.run(&format!("submit --now --mem {total_mb}M -- true")).exits(75).says("of RAM available");
    lab.run(&format!("submit --mem {}M -- true", total_mb + 1)).exits(2).says("; the largest has");
    lab.run(&format!("submit --gpus 0 --cpus {} -- true", cpus() + 1)).exits(2).says("no host has");
    lab.run("submit --mem 64 -- true").exits(2).says("write it with its unit");

    let borrower = lab.hold(&format!("--preemptible {half}"));
    let owner = lab.hold(&half);
    assert_has(&end_of(&lab, &borrower)["reason"], "gave way to");
    lab.run(&format!("submit --now {half} -- true"))
        .exits(75)
        .says("of RAM left that no job has been promised");
    lab.queue("next", &half);
    lab.crash(&owner);
    assert_eq!(lab.await_ran(1), "next");
}

#[test]
fn a_job_that_has_waited_long_for_processors_is_not_passed_by_smaller_ones() {
    let mut lab = Lab::new(&[("a", &[24; 3])]);
    lab.set("sharing.drain_after = '1ms'");
    let first = lab.hold("--cpus 1");
    lab.queue("large", &format!("--cpus {}", cpus()));
    lab.queue("small", "--cpus 1");
    lab.run(&format!("cancel {first}")).ok();
    assert_eq!(lab.await_ran(2), "large small");
}

#[test]
fn the_pool_can_set_a_default_for_each_gpu() {
    let mut lab = Lab::new(&[("a", &[24; 2])]);
    lab.set("limits.default_cpus_per_gpu = 1\nlimits.default_mem_per_gpu = '100M'");
    assert_eq!(lab.run(&format!("run --gpus 2 --cmd '{SHOW_CPUS}'")).ok().stdout, "2 2\n");
    lab.run("show last").ok().prints("limit 200 MB");
    assert_eq!(
        lab.run(&format!("run --cpus 0 --cmd '{SHOW_CPUS}'")).ok().stdout,
        format!("{} unset\n", cpus())
    );
    lab.set("limits.default_mem_per_gpu = 32");
    lab.run("ls").exits(2).says("`32` is not a clear size");
}

#[test]
fn above_its_memory_a_job_is_killed_as_oom_and_its_retry_needs_no_larger_card() {
    let lab = Lab::with_one_gpu();
    let id = lab.submit(
        "--mem 100M --retries 1 --grace 10m",
        &format!("trap '' TERM; {}", filling(200, "time.sleep(600)")),
    );
    let job = lab.wait(&id);
    assert_eq!(
        (standing(&job).as_str(), &job["reason"]),
        ("oom 2", &"used more RAM than its --mem of 100 MB".into())
    );
    assert!(!lab.run(&format!("show {id}")).ok().stderr.contains("larger card"));
    assert!(!lab.file(&format!("{id}.2"), "job.json").contains("outgrown"));
}

#[test]
fn shared_pages_count_once_and_those_of_files_not_at_all() {
    let lab = Lab::under(env!("CARGO_TARGET_TMPDIR"), &[("a", &[24])]);
    lab.shell("head -c 300M /dev/zero >data").ok();
    let rest = "data = mmap.mmap(os.open(\"data\", 0), 0, prot=mmap.PROT_READ); sum(data[::4096])\n\
                [os.fork() for _ in range(2)]; print(\"forked\", flush=True)\n\
                while not os.path.exists(\"../gate\"): time.sleep(0.02)";
    let id = lab.submit("--mem 250M", &filling(150, rest));
    eventually("it has been measured", || {
        let job = lab.show(&id);
        assert_eq!(job["finished"], false, "{job:#}");
        lab.file(&id, "stdout.log").lines().count() == 4 && job["peak_ram_mb"].as_u64() >= Some(150)
    });
    lab.open_gate();
    let job = lab.wait(&id);
    assert!(job["status"] == "completed" && job["peak_ram_mb"].as_u64() < Some(250), "{job:#}");
}

#[test]
fn workers_that_come_and_go_do_not_multiply_a_jobs_memory() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    let churns = [
        "with multiprocessing.get_context(\"fork\").Pool(6) as pool: pool.map(abs, range(6))",
        "subprocess.run(\"true\")",
    ];
    let ids = churns.map(|churn| {
        let rest = format!("import multiprocessing, subprocess\nwhile time.process_time() < 2:\n {churn}");
        lab.submit("--mem 280M", &filling(200, &rest))
    });
    for job in ids.map(|id| lab.wait(&id)) {
        assert!(job["status"] == "completed" && job["peak_ram_mb"].as_u64() < Some(280), "{job:#}");
    }
}

on_all! {
    fn show_has_the_peak_ram_and_the_cpu_use_of_even_a_short_job(lab) {
        let id = lab.submit("--host n1", &filling(80, "while time.process_time() < 0.3: pass"));
        let job = lab.wait(&id);
        assert!((75..200).contains(&job["peak_ram_mb"].as_u64().unwrap()), "{job:#}");
        assert!(job["cpu_seconds"].as_f64() >= Some(0.3), "{job:#}");
        lab.run(&format!("show {id}")).ok().prints("CPUs on average").prints("peak ");
    }
}
