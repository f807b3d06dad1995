//! A real terminal: a tmux server of the test's own, with one shell in it.

use std::path::Path;

use super::{GPUDIBS, Lab, Run, SYSTEM_PATH, within};

pub struct Terminal<'a>(&'a Lab);

impl Lab {
    pub fn terminal(&self, columns: u16, rows: u16) -> Terminal<'_> {
        let path = format!("{}:{SYSTEM_PATH}", Path::new(GPUDIBS).parent().unwrap().display());
        let (terminal, size) = (Terminal(self), format!("-x {columns} -y {rows}"));
        let shell = format!("exec env PATH={path} SHELL=/bin/bash PS1='outer> ' bash --norc");
        terminal.tmux(["new-session", "-d"].into_iter().chain(size.split(' ')).chain([shell.as_str()]));
        terminal.shows("outer>");
        terminal
    }
}

impl Terminal<'_> {
    pub fn tmux<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> String {
        let mut tmux = self.0.program("tmux");
        tmux.env("LANG", "C.UTF-8")
            .args(["-f", "/dev/null", "-S", "../tmux"])
            .args(arguments)
            .run()
            .ok()
            .stdout
    }

    pub fn enter(&self, line: &str) {
        self.tmux(["send-keys", "-l", line]);
        self.press("Enter");
    }

    /// By tmux's names, with spaces between them.
    pub fn press(&self, keys: &str) {
        self.tmux(["send-keys"].into_iter().chain(keys.split(' ')));
    }

    pub fn screen(&self) -> String {
        self.tmux(["capture-pane", "-p", "-J"])
    }

    /// Returns the screen, once that is on it.
    #[track_caller]
    pub fn shows(&self, text: &str) -> String {
        self.until(text, |screen| screen.contains(text))
    }

    #[track_caller]
    pub fn until(&self, what: &str, condition: impl Fn(&str) -> bool) -> String {
        let mut screen = String::new();
        let has_come = within(std::time::Duration::from_secs(60), || {
            screen = self.screen();
            condition(&screen)
        });
        assert!(has_come, "never shown: {what}\n{screen}");
        screen
    }

    /// The pid of the `gpudibs` command that it runs.
    pub fn pid_of(&self, verb: &str) -> i32 {
        let is_it = |(_, line): &(i32, String)| line.starts_with(&format!("gpudibs {verb} "));
        self.0.processes().into_iter().find(is_it).unwrap().0
    }
}

impl Drop for Terminal<'_> {
    /// As when its window is closed.
    fn drop(&mut self) {
        self.0.program("tmux").args(["-S", "../tmux", "kill-server"]).run();
    }
}
