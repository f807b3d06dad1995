//! Real accounts that exist for one test alone. Needs root.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use super::{GPUDIBS, HELPER, Lab, Run, eventually};

/// `user1` has the uid 60001, and so on.
pub const USERS: [u32; 4] = [60_001, 60_002, 60_003, 60_004];

impl Lab {
    /// Gives this thread, and all that it starts, its own `/etc/passwd`, and a `/proc` that hides each
    /// user's processes from the others.
    pub fn with_accounts(self) -> Lab {
        let none = None::<&str>;
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
        let home = self.path("home");
        let passwd = USERS.map(|uid| format!("user{}:*:{uid}:{uid}::{}:/bin/sh\n", uid % 10, home.display()));
        let group = USERS.map(|uid| format!("user{}:*:{uid}:\n", uid % 10));
        for (name, lines) in [("passwd", passwd), ("group", group)] {
            let original = format!("/etc/{name}");
            let copy = self.write(name, lines.concat() + &fs::read_to_string(&original).unwrap());
            mount(Some(&copy), original.as_str(), none, MsFlags::MS_BIND, none).unwrap();
        }
        mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), Some("hidepid=2")).unwrap();
        self.open_to_others();
        self
    }

    /// Puts the programs where other users can run them, and makes the pool's folders.
    pub fn open_to_others(&self) {
        self.make_folder("bin", 0o755);
        self.program("cp").args([GPUDIBS, HELPER, "../bin"]).run().ok();
        self.make_folder("work", 0o1777);
        self.run("ls").ok();
    }

    /// Fills the pool's one card until the gate opens. Behind that, each of these users has jobs with the shell text,
    /// which can append to `work/ran`. Returns once all their runners have probed.
    pub fn with_waiting_users(self, users: u32, jobs: usize, text: &str) -> Lab {
        self.open_to_others();
        fs::set_permissions(self.write("work/ran", ""), Permissions::from_mode(0o666)).unwrap();
        self.hold("");
        for uid in USERS[0]..USERS[0] + users {
            self.command_as(uid, &format!("submit --sweep n=1..{jobs} --cmd")).arg(text).run().ok();
            eventually("its runner has probed", || {
                self.shell(&format!("grep -rq GPU- ../pool/users/{uid}/runners")).code == Some(0)
            });
        }
        self
    }

    /// After [`Lab::over_ssh`]. ssh minds an open key only if it is the user's own.
    pub fn share_keys(&self) {
        self.make_folder("ssh", 0o755);
        self.write("ssh/known_hosts", format!("* {}", self.read("ssh/host.pub")));
        fs::set_permissions(self.path("ssh/user"), Permissions::from_mode(0o644)).unwrap();
    }

    pub fn program_as(&self, uid: u32, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.program(program);
        command.uid(uid).gid(uid);
        command
    }

    pub fn command_as(&self, uid: u32, arguments: &str) -> Command {
        let mut command = self.program_as(uid, self.path("bin/gpudibs"));
        command.args(shlex::split(arguments).unwrap());
        command
    }
}
