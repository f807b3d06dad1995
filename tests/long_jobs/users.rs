//! Pre-emption and updates among real accounts, none of which can see another's processes. Needs root.

use super::*;

const ANA: u32 = USERS[0];
const RAJ: u32 = USERS[1];

fn submit_as(lab: &Lab, uid: u32, options: &str) -> String {
    lab.command_as(uid, &format!("submit {options} --cmd")).arg(AWAIT_GATE).run().ok().stdout.trim().into()
}

#[test]
fn a_booked_card_is_borrowed_until_its_booker_wants_it() {
    let lab = Lab::with_one_gpu().with_accounts();
    lab.command_as(RAJ, "book --for 2h").run().ok();
    lab.command_as(ANA, "submit --now -- true").run().exits(75);
    let borrower = submit_as(&lab, ANA, "--preemptible");
    lab.await_status(&borrower, "running");
    let state_for =
        |uid| lab.command_as(uid, "gpus --json").run().json()["hosts"][0]["gpus"][0]["state"].take();
    assert_eq!([state_for(RAJ), state_for(USERS[2])], ["preemptible", "job"]);

    // The booking keeps a third user out, so nothing is stopped for them.
    lab.command_as(USERS[2], "submit --now -- true").run().exits(75).says("booked by user2");
    assert_eq!(lab.file(&borrower, "stop.json"), "");
    lab.command_as(RAJ, "run --now -- true").run().ok();
    lab.await_status(&format!("{borrower}.2"), "running");
    assert_has(&end_of(&lab, &borrower)["reason"], "gave way to user2's job");
}

#[test]
fn borrowed_cards_do_not_count_in_fair_share() {
    let lab = Lab::new(&[("a", &[24; 2]), ("b", &[24; 2])]).with_accounts();
    submit_as(&lab, ANA, "--preemptible --gpus 2 --host b");
    submit_as(&lab, RAJ, "--host a");
    let blocker = lab.hold("--host a");
    let [second, first] = [RAJ, ANA].map(|uid| submit_as(&lab, uid, "--host a"));
    lab.command_as(ANA, &format!("show {first}")).run().ok().prints("next in line");
    lab.run(&format!("cancel {blocker}")).ok();
    lab.await_status(&first, "running");
    assert_eq!(lab.file(&second, "status"), "queued\n");
}

#[test]
fn a_limit_is_not_extended_into_anothers_booking_and_a_booking_minds_an_extension() {
    let lab = Lab::with_one_gpu().with_accounts();
    let id = submit_as(&lab, ANA, "--time 1h");
    let update = |time: &str| lab.command_as(ANA, &format!("update {id} --time {time}")).run();
    lab.command_as(ANA, "book --at 'in 2h' --for 1h").run().ok();
    lab.command_as(RAJ, "book --at 'in 10h' --for 1h").run().ok();
    update("+12h").exits(1).says("user2 has booked its GPU 0, which leaves it a limit of");
    assert_eq!(lab.show(&id)["time_limit_seconds"], 3600.0);
    update("5h").ok();

    let booking = lab.command_as(USERS[2], "book --json --for 1h").run().ok().json();
    let starts_at: gpudibs_pool::Timestamp = serde_json::from_value(booking["starts_at"].clone()).unwrap();
    assert_eq!((starts_at.since(gpudibs_pool::Timestamp::now()).as_secs_f64() / 3600.0).round(), 5.0);
    lab.command_as(RAJ, &format!("update {id} --time 1m")).run().exits(1).says("only they can change it");
}

#[test]
fn one_user_sees_how_much_of_its_memory_anothers_job_uses() {
    let lab = Lab::new(&[("a", &[24; 2])]).with_accounts();
    let text = format!("ballast=$(head -c 200M /dev/zero | tr '\\0' x); {AWAIT_GATE}");
    lab.command_as(ANA, "submit --mem 1G --cmd").arg(text).run().ok();
    let promises = lab.locks().into_iter().find(|name| name.ends_with(".promises")).unwrap();
    let promises: Value = serde_json::from_str(&lab.read(&format!("pool/locks/{promises}"))).unwrap();
    let token = promises["jobs"][0]["token"].as_str().unwrap();
    let shown_mb = || {
        let table = lab.program_as(RAJ, "cat").arg("/proc/net/unix").run().ok().stdout;
        table.lines().find_map(|line| line.split_once(&format!("memory/{token}/"))?.1.parse::<u64>().ok())
    };
    eventually("the figure is shown", || shown_mb() >= Some(200));
}

/// The lab's accounts come with a mount namespace, in which sysfs can be made up.
#[test]
fn a_job_is_pinned_near_its_card_where_the_host_says() {
    let lab = Lab::with_one_gpu().with_accounts();
    lab.change_gpu("a", 0, serde_json::json!({"pci_path": "pci0000:00/0000:3b:00.0"}));
    let last = gpudibs_locks::capacity::cpus().last().unwrap();
    lab.write("bus/pci/devices/0000:3b:00.0/local_cpulist", format!("{last}-4000\n"));
    lab.shell("mount --bind ../bus /sys/bus").ok();
    lab.run("run --cpus 1 -- grep Cpus_allowed_list /proc/self/status").ok().prints(&format!("\t{last}\n"));
}
