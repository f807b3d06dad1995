//! `autostart`, with a real cron that has crontabs of its own.

use nix::mount::{MsFlags, mount};

use crate::harness::*;

#[test]
fn after_a_reboot_cron_takes_up_the_queue_and_the_users_other_lines_stay() {
    // cron takes a bare % for the end of a command.
    let parent = tempfile::Builder::new().prefix("100% of it's").tempdir().unwrap();
    std::fs::set_permissions(&parent, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let lab = Lab::with_one_gpu().with_accounts();
    for folder in ["/var/spool/cron", "/run", "/etc/cron.d"] {
        mount(Some("tmpfs"), folder, Some("tmpfs"), MsFlags::empty(), Some("mode=755")).unwrap();
    }
    mount(Some("/dev/null"), "/etc/crontab", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    let shadow = lab.write("shadow", "user1:*:20000:0:99999:7:::\n");
    mount(Some(&shadow), "/etc/shadow", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    lab.shell("install -d -m 1730 -g crontab /var/spool/cron/crontabs").ok();
    let pool = parent.path().join("pool");
    std::os::unix::fs::symlink(lab.path("pool"), &pool).unwrap();
    let run = |arguments: &str| lab.command_as(USERS[0], arguments).env("GPUDIBS_POOL", &pool).run();
    let crontab = |text: &str| lab.program_as(USERS[0], "sh").args(["-c", text]).run().ok().stdout;

    let own = format!("# mine\nLAB={}\n0 4 1 1 * true\n", lab.root().display());
    crontab(&format!("printf %s '{own}' | crontab -"));
    run("doctor").prints("`gpudibs autostart` would have 1 host take up");
    (0..2).for_each(|_| drop(run("autostart").ok().prints("a: your crontab starts your queue")));
    assert_eq!(crontab("crontab -l").strip_prefix(&own).unwrap().lines().count(), 1);
    assert!(!run("doctor").stdout.contains("autostart"));

    let running = run("submit -- sleep 3600").ok().stdout;
    let waiting = run("submit -- true").ok().stdout;
    lab.runners().into_iter().for_each(end_process);
    eventually("nothing starts another runner", || {
        lab.processes().iter().all(|(_, line)| !line.contains(" reconcile "))
    });
    lab.runners().into_iter().for_each(end_process);
    lab.crash(running.trim());
    lab.await_no_process();
    let mut cron = lab.program("/usr/sbin/cron").arg("-f").spawn().unwrap();
    lab.await_status(waiting.trim(), "completed");
    lab.await_status(running.trim(), "lost");
    cron.kill().and_then(|()| cron.wait()).unwrap();

    run("autostart --remove").ok();
    assert_eq!(crontab("crontab -l"), own);
}

#[test]
fn a_crontab_that_cannot_be_read_is_not_replaced() {
    let lab = Lab::with_one_gpu();
    lab.write(
        "bin/crontab",
        "#!/bin/sh\necho $1 >>$LAB/calls; echo 'You are not allowed to use this program' >&2; exit 1",
    );
    lab.shell("gpudibs autostart").exits(1).says("a: crontab failed: You are not allowed");
    assert_eq!(lab.read("calls"), "-l\n");
}
