//! Hosts that truly cannot see the pool, the workdir or the user's home: an sshd in a mount namespace of its
//! own. Their home is `far/`, and `small/` is a disk of 24 MB. Needs root.

use super::{Lab, SYSTEM_PATH, end_process};

impl Lab {
    /// After [`Lab::over_ssh`]. `detail` is TOML for each of those hosts.
    pub fn with_unshared(mut self, hosts: &[&str], detail: &str) -> Lab {
        self.make_folder("far", 0o1777);
        self.make_folder("small", 0o755);
        // A test can take a tool away from here, or wrap it.
        self.make_folder("far-bin", 0o755);
        let tools = "sh bash cat chmod date env flock head id kill ls mkdir mv rm rmdir sleep sync true uname wc rsync";
        for tool in tools.split(' ').filter_map(|tool| which::which_in(tool, Some(SYSTEM_PATH), "/").ok()) {
            std::os::unix::fs::symlink(&tool, self.path("far-bin").join(tool.file_name().unwrap())).unwrap();
        }
        let root = self.root().display().to_string();
        let hide = format!(
            "cd /; for d in pool work home small; do mount -t tmpfs -o size=24m none {root}/$d || exit; done; exec \"$@\""
        );
        let settings = format!(
            "KexAlgorithms curve25519-sha256\nSetEnv HOME={root}/far PATH={root}/far-bin LAB={root} \
             GPUDIBS_SCRATCH={root}/scratch GPUDIBS_FAULTS={root}/faults FROM_THE_HOST=yes"
        );
        let port = self.start_sshd("far-log", &settings, &["unshare", "--mount", "sh", "-c", &hide, "sh"]);
        let theirs =
            format!("Match exec \"test -e {root}/down\"\nPort 1\nHost {}\nPort {port}\n", hosts.join(" "));
        self.write("ssh/defaults", theirs + &self.read("ssh/defaults"));
        self.configure_ssh("");
        self.set_unshared(hosts, detail);
        self
    }

    pub fn set_unshared(&mut self, hosts: &[&str], detail: &str) {
        self.set(&String::from_iter(
            hosts.iter().map(|host| format!("[[hosts]]\nname = '{host}'\nshared = false\n{detail}\n")),
        ));
    }

    /// Cuts the connections, and refuses new ones until [`Lab::plug_in`].
    pub fn unplug(&self) {
        self.write("down", "");
        // One that has read its settings already would open a connection anew.
        let clients = self.processes().into_iter().filter(|(_, line)| line.starts_with("ssh -F"));
        clients.for_each(|(pid, _)| end_process(pid));
        self.close_connections();
    }

    pub fn plug_in(&self) {
        std::fs::remove_file(self.path("down")).unwrap();
    }
}
