//! What the screen shows, and what each key does to it.

use std::time::{Duration, Instant};

use gpudibs_client::backend::{GpuUpdate, HostReport, Loads};
use gpudibs_jobs::JobId;
use gpudibs_pool::Timestamp;
use ratatui::crossterm::event::{Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};

use super::jobs::Verb;
use super::update::{JobRow, Update};

/// How much longer than a refresh an answer may take before the host is greyed out.
const SLACK: Duration = Duration::from_secs(3);
const PAGE: isize = 10;

pub struct Screen {
    hosts: Vec<HostPane>,
    jobs: Vec<JobRow>,
    interval: Duration,
    /// By id, so that a key never acts on a job that has slid into the row.
    selection: Option<JobId>,
    pub log: Option<(JobId, Vec<String>)>,
    pub filter: String,
    pub mode: Mode,
    pub message: Option<String>,
    /// Whether the arrows scroll the hosts, and how many are passed over.
    pub scrolls_hosts: bool,
    pub first_host: usize,
}

pub struct HostPane {
    pub name: String,
    /// The last that had cards.
    pub report: Option<HostReport>,
    pub error: Option<String>,
    pub loads: Loads,
    heard_at: Instant,
}

#[derive(Clone, PartialEq)]
pub enum Mode {
    Looking,
    Filtering,
    /// Whether to cancel this job, with its label.
    Asking(JobId, String),
}

pub enum Action {
    Quit,
    Run(Verb, JobId),
}

impl Screen {
    pub fn new(hosts: &[String], interval: Duration) -> Screen {
        let blank = |name: &String| HostPane {
            name: name.clone(),
            report: None,
            error: None,
            loads: Loads::new(),
            heard_at: Instant::now(),
        };
        Screen {
            hosts: hosts.iter().map(blank).collect(),
            jobs: Vec::new(),
            interval,
            selection: None,
            log: None,
            filter: String::new(),
            mode: Mode::Looking,
            message: None,
            scrolls_hosts: false,
            first_host: 0,
        }
    }

    pub fn all_hosts(&self) -> &[HostPane] {
        &self.hosts
    }

    pub fn all_jobs(&self) -> &[JobRow] {
        &self.jobs
    }

    /// Those that the filter lets through. One that is only about jobs hides no host.
    pub fn hosts(&self) -> Vec<&HostPane> {
        let matches = |host: &&HostPane| {
            let gpus = host.report.iter().flat_map(|report| &report.gpus);
            let words = gpus.flat_map(|report| report.users.iter().chain(&report.gpu.name));
            let of_node = host.report.iter().flat_map(|report| &report.node).flat_map(|node| node.words());
            self.matches(words.chain(of_node).chain([&host.name]).map(String::as_str))
        };
        let found: Vec<_> = self.hosts.iter().filter(matches).collect();
        if found.is_empty() { self.hosts.iter().collect() } else { found }
    }

    pub fn jobs(&self) -> impl Iterator<Item = &JobRow> {
        // Not by why it waits, which names other people's jobs.
        self.jobs.iter().filter(|row| self.matches(row.cells.iter().take(5).map(|cell| cell.text.as_str())))
    }

    pub fn selected(&self) -> Option<&JobRow> {
        self.jobs().find(|row| Some(&row.id) == self.selection.as_ref())
    }

    /// Why what is shown of the host is not to be trusted.
    pub fn why_outdated(&self, host: &HostPane) -> Option<String> {
        let silence = Some(host.heard_at.elapsed()).filter(|&silence| silence > self.interval + SLACK);
        let silent = || Some(format!("no answer for {}", gpudibs_pool::duration::format_elapsed(silence?)));
        host.error.clone().or_else(silent)
    }

    pub(super) fn take(&mut self, update: Update) -> Option<Action> {
        let mut action = None;
        match update {
            Update::HungUp => action = Some(Action::Quit),
            Update::Input(Event::Key(key)) if key.kind == KeyEventKind::Press => action = self.press(key),
            Update::Input(_) => {}
            Update::Host(update) => {
                if let Some(host) = self.hosts.iter_mut().find(|host| host.name == update.report.host) {
                    host.take(*update);
                }
            }
            Update::Jobs(jobs) => self.jobs = jobs,
            Update::Log(id, lines) => self.log = Some((id, lines)),
            Update::Message(message) => self.message = Some(message),
        }
        if self.selected().is_none() {
            let first = self.jobs().find(|row| row.is_mine).or(self.jobs().next());
            self.selection = first.map(|row| row.id.clone());
        }
        action
    }

    fn matches<'a>(&self, mut words: impl Iterator<Item = &'a str>) -> bool {
        let filter = self.filter.to_lowercase();
        filter.is_empty() || words.any(|word| word.to_lowercase().contains(&filter))
    }

    fn press(&mut self, key: KeyEvent) -> Option<Action> {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Action::Quit);
        }
        self.message = None;
        match (std::mem::replace(&mut self.mode, Mode::Looking), key.code) {
            (Mode::Asking(job, label), KeyCode::Char('y' | 'Y')) => {
                self.message = Some(format!("cancelling {label}"));
                return Some(Action::Run(Verb::Cancel, job));
            }
            (Mode::Asking(..), _) | (Mode::Filtering, KeyCode::Enter) => {}
            (_, KeyCode::Esc) => self.filter.clear(),
            (Mode::Filtering, code) => {
                match code {
                    KeyCode::Char(letter) => self.filter.push(letter),
                    KeyCode::Backspace => drop(self.filter.pop()),
                    _ => {}
                }
                (self.mode, self.first_host) = (Mode::Filtering, 0);
            }
            (_, KeyCode::Char('q')) => return Some(Action::Quit),
            (_, KeyCode::Char('/')) => self.mode = Mode::Filtering,
            (_, KeyCode::Tab) => self.scrolls_hosts = !self.scrolls_hosts,
            (_, KeyCode::Up | KeyCode::Char('k')) => self.step(-1),
            (_, KeyCode::Down | KeyCode::Char('j')) => self.step(1),
            (_, KeyCode::PageUp) => self.step(-PAGE),
            (_, KeyCode::PageDown) => self.step(PAGE),
            (_, KeyCode::Char(letter @ ('c' | 'r'))) => return self.act(letter == 'c'),
            _ => {}
        }
        None
    }

    fn step(&mut self, by: isize) {
        if self.scrolls_hosts {
            self.first_host =
                self.first_host.saturating_add_signed(by).min(self.hosts().len().saturating_sub(1));
            return;
        }
        let at = self.jobs().position(|row| Some(&row.id) == self.selection.as_ref()).unwrap_or(0);
        self.selection = self.jobs().take(at.saturating_add_signed(by) + 1).last().map(|row| row.id.clone());
    }

    fn act(&mut self, cancels: bool) -> Option<Action> {
        let row = self.selected()?;
        let (id, label) = (row.id.clone(), row.label.clone());
        match (row.is_mine, cancels, row.status.is_final()) {
            (false, ..) => self.message = Some(format!("{label} is not yours")),
            (_, true, true) => self.message = Some(format!("{label} has ended already")),
            (_, true, false) => self.mode = Mode::Asking(id, label),
            (_, false, false) => self.message = Some(format!("{label} has not ended yet")),
            (_, false, true) => {
                self.message = Some(format!("retrying {label}"));
                return Some(Action::Run(Verb::Retry, id));
            }
        }
        None
    }
}

impl HostPane {
    fn take(&mut self, GpuUpdate { report, loads }: GpuUpdate) {
        let oldest = Timestamp::now().minute() - GpuUpdate::MINUTES;
        loads.into_iter().for_each(|(uuid, more)| self.loads.entry(uuid).or_default().extend(more));
        self.loads.values_mut().for_each(|minutes| minutes.retain(|&minute, _| minute >= oldest));
        (self.error, self.heard_at) = (report.error.clone(), Instant::now());
        if self.error.is_none() {
            self.report = Some(report);
        }
    }
}
