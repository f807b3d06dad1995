//! Jobs that record what they see, and bringing a pool to rest so that the checker can judge it.

use std::fs::File;
use std::process::Command;
use std::time::{Duration, SystemTime};

use super::checker::{self, Verdict};
use super::{Lab, Run, within};

impl Lab {
    /// Makes `../witness SHELL-TEXT` a job.
    pub fn with_witness(self) -> Lab {
        ["records", "cards"].into_iter().for_each(|folder| self.make_folder(folder, 0o777));
        let text = include_str!("../fixtures/witness").replacen(
            '\n',
            "\nRECORDS=$LAB/records CARDS=$LAB/cards\n",
            1,
        );
        self.write("witness", text);
        self
    }

    /// Has each user type `ls` until all has ended. Time is made to pass by ageing the signs of life.
    /// Dead locks may stay, for the next job to remove. Returns false if the pool never comes to rest.
    pub fn recover(&self, users: &[&dyn Fn(&str) -> Command]) -> bool {
        // A long queue on a busy machine takes minutes, so a minute in which jobs have run earns another.
        for _ in 0..10 {
            let runs = self.names_in("records").len();
            if self.comes_to_rest_within_a_minute(users) {
                return true;
            }
            if self.names_in("records").len() == runs {
                break;
            }
        }
        false
    }

    fn comes_to_rest_within_a_minute(&self, users: &[&dyn Fn(&str) -> Command]) -> bool {
        let mut quiet_looks = 0;
        within(Duration::from_secs(60), || {
            self.age_signs();
            let is_idle = |user: &&dyn Fn(&str) -> Command| {
                let ran = user("ls --status queued,starting,running").run();
                ran.code == Some(0) && ran.stdout.is_empty()
            };
            let is_quiet = users.iter().filter(|user| !is_idle(user)).count() == 0
                && checker::leftovers(&self.path("pool")).iter().all(|path| path.starts_with("locks/"))
                && self.processes().iter().all(|(_, line)| line.starts_with("ssh") || line.contains("/sshd"));
            quiet_looks = if is_quiet { quiet_looks + 1 } else { 0 };
            std::thread::sleep(Duration::from_millis(if is_quiet { 0 } else { 150 }));
            quiet_looks == 2
        })
    }

    pub fn judge(&self, accepted: &[String]) -> Verdict {
        checker::judge(&self.path("pool"), &self.path("records"), accepted)
    }

    pub fn age_signs(&self) {
        let hour = Duration::from_secs(3600);
        for sign in checker::leftovers(&self.path("pool")).iter().filter(|path| path.contains("/active/")) {
            let _ = File::open(self.path("pool").join(sign))
                .and_then(|sign| sign.set_modified(SystemTime::now() - hour));
        }
    }
}
