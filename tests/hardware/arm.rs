//! Real aarch64 helpers under qemu-user, from the tarballs. `scripts/test-arm` puts all that into place.

use std::os::unix::fs::symlink;
use std::process::{Child, Stdio};

use serde_json::json;

use crate::harness::*;

const TOOLS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/arm");
/// Prints the processor type of the supervisor's program, from the header of its file.
const SUPERVISOR_TYPE: &str = r#"read -r _ _ _ parent _ </proc/$PPID/stat
    while IFS= read -r -d '' word; do [[ $word != */gpudibs-remote* ]] || /usr/bin/readelf -h $word; done </proc/$parent/cmdline"#;

/// Makes the namespaces in which aarch64 programs run and the kernel calls itself aarch64. It stays until its input ends.
const BOOT: &str = r#"mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
    printf '%s' ":aarch64:M:18:\xb7\x00::$LAB/arm/qemu:" >/proc/sys/fs/binfmt_misc/register
    mount --bind $LAB/arm/processor /proc/sys/kernel/arch
    for folder; do mount -t tmpfs none $LAB/$folder; done
    cd /; echo $$ >$LAB/arm/pid; exec cat"#;

/// A pool with the hosts `x86` and `arm`.
struct MixedLab {
    namespaces: Child,
    lab: Lab,
}

impl MixedLab {
    fn new(has_the_disk: bool) -> MixedLab {
        let mut lab = Lab::new(&[("x86", &[24]), ("arm", &[96])]).over_ssh("");
        lab.write("arm/processor", "aarch64\n");
        lab.write(
            "arm/qemu",
            format!("#!/bin/sh\nexec {TOOLS}/usr/bin/qemu-aarch64 -L {TOOLS}/usr/aarch64-linux-gnu \"$@\""),
        );
        let mut boot = lab.program("unshare");
        boot.args(["--user", "--map-root-user", "--mount", "sh", "-ec", BOOT, "sh"]);
        let namespaces = boot
            .args(["pool", "work"].iter().filter(|_| !has_the_disk))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let enter = format!(
            "#!/bin/sh\nexec nsenter --user --mount --preserve-credentials --target {} --wdns=$PWD \"$@\"",
            lab.await_file("arm/pid")
        );
        let enter = lab.write("arm/enter", enter);
        lab.give_own_sshd(
            "arm",
            &format!("ForceCommand cd; exec {} sh -c \"$SSH_ORIGINAL_COMMAND\"", enter.display()),
        );
        if !has_the_disk {
            lab.set_unshared(&["arm"], "");
        }
        symlink(format!("{TOOLS}/x86_64/bin"), lab.path("bin")).unwrap();
        MixedLab { namespaces, lab }
    }

    /// With the programs of the tarball.
    fn run(&self, arguments: &str) -> Ran {
        self.lab.program(self.lab.path("bin/gpudibs")).args(shlex::split(arguments).unwrap()).run()
    }

    fn submit(&self, options: &str, text: &str) -> String {
        self.run(&format!("submit {options} --cmd {}", shlex::try_quote(text).unwrap()))
            .ok()
            .stdout
            .trim()
            .into()
    }

    fn launches_queues_and_cancels(&self, options: &str) {
        let first = self.submit(options, "sleep 600 & setsid sleep 600 & wait");
        self.lab.await_status(&first, "running");
        let second = self.submit(options, SUPERVISOR_TYPE);
        assert_eq!(self.lab.file(&second, "status"), "queued\n");
        self.run(&format!("cancel {first}")).ok();
        self.lab.await_status(&second, "completed");
        self.run(&format!("logs {second}")).ok().prints("AArch64");
        assert_eq!(self.lab.file(&first, "status"), "cancelled\n");
        assert!(self.lab.processes().iter().all(|(_, line)| !line.starts_with("sleep 600")));
    }
}

impl Drop for MixedLab {
    fn drop(&mut self) {
        drop(self.namespaces.stdin.take());
        self.namespaces.wait().unwrap();
    }
}

#[test]
fn a_job_goes_to_the_submitters_processor_type_unless_it_names_another() {
    let mixed = MixedLab::new(true);
    mixed.launches_queues_and_cancels("--arch aarch64");
    for gpus in [0, 1] {
        let job = mixed.submit(&format!("--gpus {gpus}"), SUPERVISOR_TYPE);
        mixed.lab.await_status(&job, "completed");
        mixed.run(&format!("logs {job}")).ok().prints("X86-64");
    }
    mixed.run("run --arch any -- true").ok().says("started on arm");
    mixed.run("submit --host arm -- true").exits(2).says("has an aarch64 processor").says("--arch");
    mixed.run("gpus --long").ok().prints("aarch64").prints("x86_64");
    mixed.run("doctor").ok();
    let helpers = || mixed.lab.names_in(&mixed.lab.mine("bin"));
    mixed.run("prune --older-than 0s").ok();
    assert_eq!(helpers().len(), 2);
}

#[test]
fn a_waiting_job_leaves_a_free_card_on_another_processor_type_alone() {
    let mixed = MixedLab::new(true);
    let ahead = mixed.submit("", AWAIT_GATE);
    let (waiting, passing) = (mixed.submit("", "true"), mixed.submit("--arch any --hold", "true"));
    mixed.run(&format!("release {passing}")).ok();
    mixed.lab.await_status(&passing, "completed");
    mixed.lab.open_gate();
    mixed.lab.await_status(&waiting, "completed");
    let hosts =
        [ahead, waiting, passing].map(|job| mixed.run(&format!("--json show {job}")).json()["host"].take());
    assert_eq!(json!(hosts), json!(["x86", "x86", "arm"]));
}

#[test]
fn a_host_without_the_disk_is_sent_its_own_helper() {
    MixedLab::new(false).launches_queues_and_cancels("--arch aarch64 --host arm");
}

#[test]
fn the_launcher_for_arm_is_the_same_release_and_stays_on_arm() {
    let mixed = MixedLab::new(true);
    mixed.run("run -- true").ok().says("started on x86");
    let on_arm = |options: &str| {
        let text = format!("../arm/enter {TOOLS}/aarch64/bin/gpudibs run {options} -- true");
        mixed.lab.shell(&text).ok()
    };
    on_arm("").says("started on arm");
    on_arm("--arch x86_64").says("started on x86");
    assert_eq!(mixed.lab.names_in(&mixed.lab.mine("bin")).len(), 2);
}

#[test]
fn a_build_from_cargo_says_how_to_get_the_other_helper() {
    for has_the_disk in [true, false] {
        let mixed = MixedLab::new(has_the_disk);
        mixed.lab.run("submit --host arm --arch any -- true").exits(1).says("its processor is aarch64");
        mixed.lab.run("doctor").exits(1).prints("from its wheel or tarball");
        mixed.lab.run("run -- true").ok();
    }
}
