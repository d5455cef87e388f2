//! `nodeplug top`: keeps the screen and the keyboard. `feed` fetches what it shows, and `screen` lays that out.

mod feed;
mod screen;
mod timeline;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::PrintStyledContent;
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};

use super::output::Stdout;
use super::signals::{OnHangUp, listen};
use feed::Feed;
use screen::{Line, Screen, Size};

/// How soon new data, or a signal to stop, is noticed.
const KEY_PERIOD: Duration = Duration::from_millis(100);
/// The size of the one screen that is printed where there is no terminal.
const PRINTED: Size = Size { columns: 120, rows: None };

pub fn show(run_dir: &Path) -> Result<()> {
    let mut feed = Feed::new(run_dir);
    let mut snapshot = feed.fetch()?;
    if !io::stdout().is_terminal() {
        let lines = Screen::new(&snapshot, PRINTED).lines(&mut 0, None);
        return Ok(lines.iter().try_for_each(|line| writeln!(Stdout, "{}", line.text().trim_end()))?);
    }
    let stop = listen(OnHangUp::Stop)?.stop;
    let updates = feed.follow().context("cannot start a thread")?;
    let _terminal = Terminal::take_over().context("cannot use the terminal")?;
    let mut error = None;
    let mut scroll = 0;
    let mut needs_drawing = true;
    while !stop.is_cancelled() {
        for update in updates.try_iter() {
            error = update.map(|new| snapshot = new).err().map(|error| format!("{error:#}"));
            needs_drawing = true;
        }
        let (columns, rows) = terminal::size()?;
        if std::mem::take(&mut needs_drawing) {
            let size = Size { columns: columns.into(), rows: Some(rows.into()) };
            draw(&Screen::new(&snapshot, size).lines(&mut scroll, error.as_deref()))?;
        }
        if event::poll(KEY_PERIOD)? {
            needs_drawing = true;
            if let Event::Key(key) = event::read()? {
                let Some(moved) = after_key(key, scroll, usize::from(rows) / 2) else { break };
                scroll = moved;
            }
        }
    }
    Ok(())
}

/// Returns the new number of rows that are scrolled away, or `None` to quit.
fn after_key(KeyEvent { code, modifiers, .. }: KeyEvent, scroll: usize, page: usize) -> Option<usize> {
    Some(match code {
        KeyCode::Char('q') | KeyCode::Esc => return None,
        KeyCode::Char('c' | 'd') if modifiers.contains(KeyModifiers::CONTROL) => return None,
        KeyCode::Down | KeyCode::Char('j') => scroll.saturating_add(1),
        KeyCode::Up | KeyCode::Char('k') => scroll.saturating_sub(1),
        KeyCode::PageDown | KeyCode::Char(' ') => scroll.saturating_add(page),
        KeyCode::PageUp => scroll.saturating_sub(page),
        KeyCode::Home | KeyCode::Char('g') => 0,
        KeyCode::End | KeyCode::Char('G') => usize::MAX,
        _ => scroll,
    })
}

/// It writes over the previous screen, since clearing that first would flicker.
fn draw(lines: &[Line]) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    for (row, line) in (0..).zip(lines) {
        queue!(out, cursor::MoveTo(0, row), Clear(ClearType::UntilNewLine))?;
        for span in &line.spans {
            queue!(out, PrintStyledContent(span.clone()))?;
        }
    }
    out.flush()
}

/// It gives the terminal back when it is dropped.
struct Terminal;

impl Terminal {
    fn take_over() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let taken = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide)?;
        Ok(taken)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // A terminal that has gone needs nothing back.
        let _ =
            execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
