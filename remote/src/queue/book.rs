//! One user's tickets, kept in memory and in order, so that each is read only once.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Batch, End, Fates, Front, Ticket, Tickets};
use gpudibs_policy::Waiting;
use gpudibs_pool::{Dir, Error, Pool, Result, Timestamp};

/// A longer list is not read at every chance. Its length decides, and not the time that a listing
/// took, which on a busy machine would upset the order of a short one.
const SHORT: usize = 500;
/// A ticket that could not be read may have met a passing fault.
const REREAD_DAMAGED: Duration = Duration::from_secs(30);

pub struct Entry {
    pub id: AttemptId,
    pub ticket: Ticket,
    /// Not to be started here until then: it is starting, has started, or cannot start here.
    pub(super) aside_until: Option<Instant>,
    /// How often it could not be started here.
    failures: u32,
    /// Enough earlier jobs of its batch are unfinished.
    pub is_throttled: bool,
    name: String,
    inode: u64,
}

impl Entry {
    /// A fault may well pass, so the first pause is short. It doubles up to a minute.
    pub(super) fn back_off(&mut self) {
        self.aside_until = Some(Instant::now() + Duration::from_millis(500 << self.failures.min(7)));
        self.failures += 1;
    }

    /// Whether only room is missing.
    pub fn is_ready(&self, now: Timestamp) -> bool {
        let ticket = &self.ticket;
        !ticket.held
            && ticket.after.is_empty()
            && ticket.not_before.is_none_or(|time| time <= now)
            && self.aside_until.is_none()
            && !self.is_throttled
    }
}

pub struct Book {
    pub user: String,
    /// By priority, then by age.
    pub entries: Vec<Entry>,
    /// Tickets that cannot be read, by name, with their inode numbers.
    pub damaged: HashMap<String, (u64, Error)>,
    changed_at: Option<Timestamp>,
    listed: Option<(Instant, Duration)>,
    damaged_read_at: Instant,
    fronts: HashMap<String, Front>,
}

impl Book {
    pub fn new(user: &str) -> Book {
        Book {
            user: user.into(),
            entries: Vec::new(),
            damaged: HashMap::new(),
            changed_at: None,
            listed: None,
            damaged_read_at: Instant::now(),
            fronts: HashMap::new(),
        }
    }

    pub fn read(pool: &Pool, user: &str) -> Book {
        let mut book = Book::new(user);
        book.refresh(pool);
        book
    }

    /// Whether a ticket has been replaced, as by a change of priority.
    pub(super) fn has_changed(&self, pool: &Pool) -> bool {
        Tickets::of(pool, &self.user)
            .ok()
            .flatten()
            .is_some_and(|tickets| tickets.changed_at() != self.changed_at)
    }

    pub(super) fn is_cheap(&self) -> bool {
        self.entries.len() <= SHORT
    }

    /// As [`Book::refresh`], but a long list takes no more than a fiftieth of the time.
    pub(super) fn refresh_if_due(&mut self, pool: &Pool) -> bool {
        let is_due = self.is_cheap()
            || self.listed.is_none_or(|(at, cost)| at.elapsed() > (cost * 50).min(Duration::from_secs(2)));
        is_due && self.refresh(pool)
    }

    /// Catches up with the folder. Returns whether a ticket is new or has changed.
    pub fn refresh(&mut self, pool: &Pool) -> bool {
        let began = Instant::now();
        let Ok(Some(tickets)) = Tickets::of(pool, &self.user) else { return false };
        let Ok(listing) = tickets.dir.entries() else { return false };
        let mut listed: HashMap<String, u64> =
            listing.into_iter().map(|entry| (entry.name, entry.inode)).collect();
        let changed_at = tickets.changed_at();
        let rereads = std::mem::replace(&mut self.changed_at, changed_at) != changed_at;
        if rereads || self.damaged_read_at.elapsed() > REREAD_DAMAGED {
            self.damaged_read_at = began;
            self.damaged.clear();
        }
        self.entries.retain(|entry| match listed.get(&entry.name) {
            Some(&inode) if inode == entry.inode && !rereads => listed.remove(&entry.name).is_some(),
            Some(_) => false,
            // A listing can be stale, so only the name itself proves a ticket gone.
            None => tickets.dir.has(&entry.name).unwrap_or(true),
        });
        self.damaged
            .retain(|name, (inode, _)| listed.get(name) == Some(inode) && listed.remove(name).is_some());
        self.listed = Some((Instant::now(), began.elapsed()));

        let before = self.entries.len();
        listed.into_iter().for_each(|(name, inode)| self.add(&tickets, name, inode));
        let has_news = self.entries.len() > before;
        if has_news {
            self.sort();
        }
        has_news
    }

    /// Reads one ticket by its name, whatever a listing says.
    pub(super) fn load(&mut self, tickets: &Tickets, id: &AttemptId) {
        self.entries.retain(|entry| entry.id != *id);
        self.add(tickets, id.to_string(), 0);
        self.sort();
    }

    /// Adds a job that has no ticket yet, to see where it would stand.
    pub(super) fn pencil_in(&mut self, id: AttemptId, ticket: Ticket) {
        self.entries.push(Entry {
            name: id.to_string(),
            id,
            ticket,
            aside_until: None,
            failures: 0,
            is_throttled: false,
            inode: 0,
        });
        self.sort();
    }

    pub(super) fn find(&mut self, id: &AttemptId) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.id == *id)
    }

    /// Looks at the other jobs that these wait for. Returns the attempts that can never start.
    pub fn check_conditions(&mut self, pool: &Pool) -> Result<Vec<(AttemptId, End)>> {
        if self.entries.iter().all(|entry| entry.ticket.after.is_empty() && entry.ticket.throttle.is_none()) {
            self.fronts.clear();
            return Ok(Vec::new());
        }
        let jobs = pool.jobs()?;
        self.check_batches(pool, &jobs);
        Ok(self.check_dependencies(&jobs))
    }

    fn check_batches(&mut self, pool: &Pool, jobs: &Dir) {
        let mut limits: HashMap<&String, u32> = HashMap::new();
        for (id, most) in self.entries.iter().filter_map(|entry| entry.ticket.throttle.as_ref()) {
            limits.entry(id).and_modify(|known| *known = (*known).max(*most)).or_insert(*most);
        }
        self.fronts.retain(|id, _| limits.contains_key(id));
        for (id, most) in limits {
            match Batch::open(pool, &self.user, id) {
                Ok(Some(batch)) => {
                    drop(self.fronts.entry(id.clone()).or_default().advance(&batch, jobs, most))
                }
                // With its folder deleted, a batch holds nothing back.
                Ok(None) => drop(self.fronts.remove(id)),
                Err(_) => drop(self.fronts.insert(id.clone(), Front::default())),
            }
        }
        for entry in &mut self.entries {
            let throttle =
                entry.ticket.throttle.as_ref().and_then(|(id, most)| Some((self.fronts.get(id)?, *most)));
            entry.is_throttled = throttle.is_some_and(|(front, most)| !front.admits(&entry.id.job, most));
        }
    }

    /// Strikes off the dependencies that are met.
    fn check_dependencies(&mut self, jobs: &Dir) -> Vec<(AttemptId, End)> {
        let mut fates = Fates::new(jobs);
        let awaited: HashSet<_> = self
            .entries
            .iter()
            .flat_map(|entry| &entry.ticket.after)
            .map(|dependency| &dependency.job)
            .collect();
        if awaited.is_empty() {
            return Vec::new();
        }
        // A job that still waits has not ended, so of thousands only a few need looking at.
        let blocked = self
            .entries
            .iter()
            .filter(|entry| entry.aside_until.is_none() && awaited.contains(&entry.id.job));
        blocked.for_each(|entry| fates.assume_unfinished(&entry.id.job));
        self.entries
            .iter_mut()
            .filter_map(|entry| fates.strike_off(&mut entry.ticket.after).map(|end| (entry.id.clone(), end)))
            .collect()
    }

    /// The jobs that lack only room, each keyed by its position in `entries`.
    pub fn ready(&self, now: Timestamp) -> Vec<Waiting<'_>> {
        let ready = self.entries.iter().enumerate().filter(|(_, entry)| entry.is_ready(now));
        ready
            .map(|(key, entry)| Waiting {
                key,
                needs: &entry.ticket.needs,
                time_limit: entry.ticket.time_limit(),
            })
            .collect()
    }

    fn add(&mut self, tickets: &Tickets, name: String, inode: u64) {
        let nameless =
            || Error::Damaged { path: tickets.dir.join(&name), why: "it is not named after a job".into() };
        match AttemptId::parse(&name).ok_or_else(nameless).and_then(|id| Ok((tickets.read(&id)?, id))) {
            Ok((ticket, id)) => self.entries.extend(ticket.map(|ticket| Entry {
                id,
                ticket,
                aside_until: None,
                failures: 0,
                is_throttled: false,
                name,
                inode,
            })),
            Err(error) => drop(self.damaged.insert(name, (inode, error))),
        }
    }

    fn sort(&mut self) {
        self.entries.sort_by(|a, b| (a.ticket.rank(), &a.name).cmp(&(b.ticket.rank(), &b.name)));
    }
}
