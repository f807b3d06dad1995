//! A real sshd on loopback, with its own keys and settings, behind every host name of a lab.

use std::fs::File;
use std::net::TcpListener;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Lab, Run, eventually};

impl Lab {
    /// `settings` are further lines for sshd.
    pub fn over_ssh(mut self, settings: &str) -> Lab {
        self.make_folder("ssh", 0o700);
        for key in ["host", "user", "stranger"] {
            self.program("ssh-keygen")
                .args(["-q", "-t", "ed25519", "-N", "", "-f"])
                .arg(self.path("ssh").join(key))
                .run()
                .ok();
        }
        let port = self.start_sshd("log", settings, &["env"]);
        let root = self.root().display();
        self.write(
            "ssh/defaults",
            format!(
                "Host *\nHostName 127.0.0.1\nPort {port}\nIdentityFile {root}/ssh/user\nIdentitiesOnly yes\nIdentityAgent none\n\
                 UserKnownHostsFile {root}/ssh/known_hosts\nGlobalKnownHostsFile /dev/null\n"
            ),
        );
        self.configure_ssh("");
        self.set(&format!(
            "transport = 'ssh'\nssh.connect_timeout = '60s'\nssh.command = ['ssh', '-F', '{}']",
            self.path("ssh/config").display()
        ));
        self
    }

    /// After [`Lab::over_ssh`]: leads that host's name to a further sshd, with these settings.
    pub fn give_own_sshd(&mut self, host: &str, settings: &str) {
        let port = self.start_sshd(host, settings, &["env"]);
        self.configure_ssh(&format!("Host {host}\nPort {port}"));
    }

    /// Lines for the top of the user's ssh config.
    pub fn configure_ssh(&self, lines: &str) {
        self.write("ssh/config", format!("{lines}\n{}", self.read("ssh/defaults")));
    }

    /// How many logins sshd has accepted.
    pub fn logins(&self) -> usize {
        self.read("ssh/log").matches("Accepted publickey").count()
    }

    /// The ssh processes that keep connections warm.
    pub fn masters(&self) -> Vec<i32> {
        self.processes().into_iter().filter(|(_, line)| line.contains("[mux]")).map(|(pid, _)| pid).collect()
    }

    pub fn close_connections(&self) {
        for pid in self.masters() {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        for name in self.names_in("scratch") {
            for socket in
                self.names_in(&format!("scratch/{name}")).iter().filter(|file| file.starts_with("ssh-"))
            {
                let _ = std::fs::remove_file(self.path("scratch").join(&name).join(socket));
            }
        }
    }

    pub fn stop_sshd(&mut self) {
        for mut sshd in self.sshds.drain(..) {
            sshd.kill().unwrap();
            sshd.wait().unwrap();
        }
        self.close_connections();
    }

    /// `through` is the command that it is given to. Returns its port.
    pub(super) fn start_sshd(&mut self, log: &str, settings: &str, through: &[&str]) -> u16 {
        let log = format!("ssh/{log}");
        // Another test may take the port between our finding it and sshd's binding it.
        let port =
            std::iter::repeat_with(|| self.try_sshd(&log, settings, through)).take(10).flatten().next();
        port.unwrap_or_else(|| panic!("sshd did not start: {}", self.read(&log)))
    }

    fn try_sshd(&mut self, log: &str, settings: &str, through: &[&str]) -> Option<u16> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let root = self.root().display();
        let driver =
            self.driver_path().map(|path| format!("LD_LIBRARY_PATH={}", path.display())).unwrap_or_default();
        let config = self.write(
            &format!("{log}.config"),
            format!(
                "{settings}\nListenAddress 127.0.0.1:{port}\nHostKey {root}/ssh/host\nAuthorizedKeysFile {root}/ssh/user.pub\n\
                 PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nPermitUserRC no\n\
                 SetEnv HOME={root}/home LAB={root} GPUDIBS_SCRATCH={root}/scratch GPUDIBS_FAULTS={root}/faults FROM_THE_HOST=yes {driver}\n"
            ),
        );
        let mut sshd = self
            .program(through[0])
            .args(&through[1..])
            .args(["/usr/sbin/sshd", "-D", "-e", "-f"])
            .arg(config)
            .stdout(Stdio::null())
            .stderr(File::create(self.path(log)).unwrap())
            .spawn()
            .unwrap();
        let is_listening = || self.read(log).contains("Server listening");
        eventually("sshd listens or gives up", || is_listening() || sshd.try_wait().unwrap().is_some());
        let port = is_listening().then_some(port);
        self.sshds.push(sshd);
        port
    }
}
