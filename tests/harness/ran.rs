//! What a finished command printed, and assertions on it.

use std::process::{Child, Command};

use serde_json::Value;

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn run(self) -> Ran;
}

impl Run for &mut Command {
    fn run(self) -> Ran {
        self.spawn().unwrap().run()
    }
}

impl Run for Child {
    fn run(self) -> Ran {
        let output = self.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ran { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn ok(self) -> Ran {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Ran {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// On standard error.
    #[track_caller]
    pub fn says(self, part: &str) -> Ran {
        super::assert_has(&self.stderr, part);
        self
    }

    /// On standard output.
    #[track_caller]
    pub fn prints(self, part: &str) -> Ran {
        super::assert_has(&self.stdout, part);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}
