//! The threads of `top`, and the loop that draws.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpudibs_client::Client;
use gpudibs_client::backend::GpuWatch;
use gpudibs_client::failure::{Failure, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event;

use super::draw;
use super::jobs::{self, Verb};
use super::state::{Action, Screen};
use super::update::Update;
use crate::interrupt;

/// The shortest time between two frames, so that updates from many hosts are drawn together.
const FRAME: Duration = Duration::from_millis(250);
const CANCEL_PATIENCE: Duration = Duration::from_secs(2);

pub fn show(client: Client, GpuWatch { hosts, interval, run }: GpuWatch) -> Result<()> {
    let ((updates, inbox), (orders, ordered)) = (mpsc::channel(), mpsc::channel());
    let (for_jobs, mut screen, mut actions) = (client.clone(), Screen::new(&hosts, interval), Vec::new());
    interrupt::catch_any_end();
    let mut terminal =
        Restoring::open().map_err(|error| Failure::failed(format!("cannot use the terminal: {error}")))?;
    feed(&updates, move |updates| {
        run(&mut |update| {
            updates
                .send(update.map_or_else(
                    |failure| Update::Message(failure.message),
                    |update| Update::Host(update.into()),
                ))
                .is_ok()
        });
        Ok(())
    });
    feed(&updates, move |updates| jobs::watch(&for_jobs, interval, &ordered, updates));
    feed(&updates, |updates| {
        while event::read().is_ok_and(|input| updates.send(Update::Input(input)).is_ok()) {}
        // Sending fails only once the screen has gone.
        let _ = updates.send(Update::HungUp);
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
        let is_urgent = matches!(item, Update::Input(_) | Update::Log(..));
        due = Some(if is_urgent { Instant::now() } else { due.unwrap_or(Instant::now() + FRAME) });
        let before = screen.selected().map(|row| row.id.clone());
        match screen.take(item) {
            Some(Action::Quit) => break,
            Some(Action::Run(verb, job)) => {
                let (client, orders) = (client.clone(), orders.clone());
                let thread = feed(&updates, move |updates| {
                    // Sending fails only once the screen has gone.
                    let _ = (
                        updates.send(Update::Message(jobs::act(&client, verb, &job))),
                        orders.send(jobs::Order::Refresh),
                    );
                    Ok(())
                });
                actions.push((verb, thread));
            }
            None => {}
        }
        if let Some(row) = screen.selected().filter(|row| Some(&row.id) != before.as_ref()) {
            // Without its thread there is only no log to show.
            let _ = orders.send(jobs::Order::Log(row.id.clone()));
        }
    }
    drop(terminal);
    // A retry must be seen through. A cancel holds once it is recorded, which takes a moment.
    let left_at = Instant::now();
    while actions.iter().any(|(verb, thread)| {
        !thread.is_finished() && (*verb == Verb::Retry || left_at.elapsed() < CANCEL_PATIENCE)
    }) {
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

/// Starts a thread whose failure becomes a message on the screen.
fn feed(
    updates: &Sender<Update>,
    work: impl FnOnce(&Sender<Update>) -> Result<()> + Send + 'static,
) -> JoinHandle<()> {
    let updates = updates.clone();
    thread::spawn(move || {
        // Sending fails only once the screen has gone.
        let _ = work(&updates).map_err(|failure| updates.send(Update::Message(failure.message)).is_ok());
    })
}

/// The terminal, given back as it was. ratatui does the same on a panic.
struct Restoring(DefaultTerminal);

impl Restoring {
    fn open() -> io::Result<Restoring> {
        ratatui::try_init().map(Restoring)
    }
}

impl Drop for Restoring {
    fn drop(&mut self) {
        // A terminal that has hung up needs no restoring.
        let _ = (self.0.show_cursor(), ratatui::try_restore());
    }
}
