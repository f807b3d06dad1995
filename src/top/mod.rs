//! The live view.
//!
//! This thread only draws. The hosts, the jobs and the keyboard each have a thread that sends it
//! [`News`], so neither a hung host nor a hung disk freezes the screen.

mod draw;
mod hosts;
mod jobs;
mod state;

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use gpudibs_jobs::JobId;
use gpudibs_pool::Host;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};

use self::state::{Action, Screen};
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::{interrupt, output};

/// News from many hosts is drawn together.
const FRAME: Duration = Duration::from_millis(250);

enum News {
    Input(Event),
    Host(usize, Box<hosts::Update>),
    Jobs(Vec<jobs::Row>),
    Log(JobId, Vec<String>),
    Message(String),
    HungUp,
}

pub fn show(context: &Context, hosts: Vec<Host>, interval: Duration) -> Result<()> {
    let ((news, inbox), (wishes, wished)) = (mpsc::channel(), mpsc::channel());
    let [for_hosts, for_jobs] = [(); 2].map(|()| Context::open(context.pool.path(), false));
    let (for_hosts, for_jobs, mut screen) = (for_hosts?, for_jobs?, Screen::new(&hosts, interval));
    interrupt::catch_any_end();
    let mut terminal =
        Restoring::open().map_err(|error| Failure::failed(format!("cannot use the terminal: {error}")))?;
    feed(&news, move |news| hosts::watch(&for_hosts, &hosts, interval, news));
    feed(&news, move |news| jobs::watch(&for_jobs, interval, &wished, news));
    feed(&news, |news| {
        while event::read().is_ok_and(|input| news.send(News::Input(input)).is_ok()) {}
        let _ = news.send(News::HungUp);
        Ok(())
    });

    let (mut due, mut drawn_at) = (Some(Instant::now()), Instant::now());
    while !interrupt::is_pressed() {
        if due.take_if(|due| *due <= Instant::now()).is_some() || drawn_at.elapsed() > interval * 2 {
            // A terminal that cannot be written to has hung up.
            let Ok(_) = terminal.0.draw(|frame| draw::all(frame, &screen)) else { break };
            drawn_at = Instant::now();
        }
        let pause = due.map_or(FRAME, |due| due.saturating_duration_since(Instant::now()));
        let Ok(item) = inbox.recv_timeout(pause) else { continue };
        let is_urgent = matches!(item, News::Input(_) | News::Log(..));
        due = Some(if is_urgent { Instant::now() } else { due.unwrap_or(Instant::now() + FRAME) });
        let before = screen.selected().map(|row| row.id.clone());
        match screen.take(item) {
            Some(Action::Quit) => break,
            Some(Action::Run(verb, job)) => {
                let (pool, wishes) = (context.pool.path().to_owned(), wishes.clone());
                feed(&news, move |news| {
                    let _ = news.send(News::Message(jobs::act(&pool, verb, &job)));
                    let _ = wishes.send(jobs::Wish::Refresh);
                    Ok(())
                });
            }
            None => {}
        }
        if let Some(row) = screen.selected().filter(|row| Some(&row.id) != before.as_ref()) {
            let _ = wishes.send(jobs::Wish::Log(row.id.clone()));
        }
    }
    Ok(())
}

/// The thread is never waited for.
fn feed(news: &Sender<News>, work: impl FnOnce(&Sender<News>) -> Result<()> + Send + 'static) {
    let news = news.clone();
    thread::spawn(move || work(&news).map_err(|failure| news.send(News::Message(failure.message)).is_ok()));
}

/// The terminal, given back as it was. ratatui does the same on a panic.
struct Restoring(DefaultTerminal);

impl Restoring {
    fn open() -> io::Result<Restoring> {
        output::mute(true);
        ratatui::try_init().map(Restoring).inspect_err(|_| output::mute(false))
    }
}

impl Drop for Restoring {
    fn drop(&mut self) {
        let _ = (self.0.show_cursor(), ratatui::try_restore());
        output::mute(false);
    }
}
