//! Lays out one screen of `nodeplug top`. It uses no terminal and no clock.

use std::collections::{BTreeSet, HashMap};

use crossterm::style::{Color, ContentStyle, StyledContent, Stylize};

use super::feed::Snapshot;
use super::timeline::{Badges, Timelines};
use crate::base::text::printable;
use crate::base::timestamp::in_two_units;
use crate::cli::tables::{time_asked, wants};
use crate::views::{DeviceView, GrantState, GrantView, ResourceView};

/// A time such as `23h59m`, and the gap after it.
const TIME_COLUMNS: usize = 7;
const GAP: usize = 2;
const SHORTEST_TIMELINE: usize = 12;
/// A column for every 10 minutes.
const LONGEST_TIMELINE: usize = 144;
const FREE: char = '.';

#[derive(Clone, Copy)]
pub struct Size {
    pub columns: usize,
    /// It is unset if everything is to be shown.
    pub rows: Option<usize>,
}

pub struct Line {
    pub spans: Vec<StyledContent<String>>,
    room: usize,
}

impl Line {
    pub fn text(&self) -> String {
        self.spans.iter().map(|span| span.content().as_str()).collect()
    }

    /// Adds as much of the text as fits.
    fn add(&mut self, text: impl ToString, style: ContentStyle) {
        let text: String = printable(&text.to_string()).chars().take(self.room).collect();
        self.room -= text.chars().count();
        self.spans.push(style.apply(text));
    }

    /// Adds a cell that takes `width` columns, with its gap.
    fn cell(&mut self, text: &str, width: usize, style: ContentStyle) {
        self.add(format!("{:width$}", shortened(&printable(text), width.saturating_sub(1))), style);
    }
}

/// Cuts out the middle, since IDs and names often differ only at their ends.
fn shortened(text: &str, width: usize) -> String {
    let characters = Vec::from_iter(text.chars());
    if characters.len() <= width || width == 0 {
        return characters.into_iter().take(width).collect();
    }
    let tail = (width - 1) / 2;
    characters[..width - 1 - tail]
        .iter()
        .chain(&['~'])
        .chain(&characters[characters.len() - tail..])
        .collect()
}

/// One row of the list that scrolls.
enum Row<'a> {
    Resource(&'a ResourceView),
    /// A part of a resource's strip, when that is too long to stand beside its name.
    Strip(&'a [DeviceView]),
    Device(&'a ResourceView, &'a DeviceView),
}

pub struct Screen<'a> {
    snapshot: &'a Snapshot,
    size: Size,
    grants: HashMap<&'a str, &'a GrantView>,
    timelines: Timelines<'a>,
    badges: Badges<'a>,
    /// The columns that the device's ID, the grant's name and the user's name take, each with its gap.
    id_width: usize,
    name_width: usize,
    user_width: usize,
}

impl<'a> Screen<'a> {
    pub fn new(snapshot: &'a Snapshot, size: Size) -> Self {
        let Snapshot { resources, grants, holds, now, .. } = snapshot;
        let with_devices = holds.iter().filter(|hold| !hold.devices.is_empty()).map(|hold| &*hold.user);
        let width = |texts: &mut dyn Iterator<Item = &str>, least: usize, most: usize| {
            (texts.map(|text| text.chars().count()).max().unwrap_or(0) + GAP).min(most).max(least)
        };
        let mut ids = resources.iter().flat_map(|resource| &resource.devices).map(|device| &*device.id);
        Self {
            snapshot,
            size,
            grants: grants.iter().map(|grant| (&*grant.name, grant)).collect(),
            timelines: Timelines::new(holds, *now),
            badges: Badges::new(BTreeSet::from_iter(
                with_devices.chain(grants.iter().map(|grant| &*grant.user)),
            )),
            id_width: width(&mut ids, 7, size.columns / 5),
            name_width: width(&mut grants.iter().map(|grant| &*grant.name), 14, size.columns / 5),
            user_width: width(&mut grants.iter().map(|grant| &*grant.user), 7, size.columns / 8),
        }
    }

    /// `scroll` is how many rows of devices are scrolled away, and is cut down to what is possible.
    pub fn lines(&self, scroll: &mut usize, error: Option<&str>) -> Vec<Line> {
        let rows = self.rows();
        let mut lines = vec![self.summary(), self.line(), self.device_heading()];
        let mut bottom = self.legend();
        let height = self.size.rows.unwrap_or(usize::MAX);
        // The queue gets what the devices leave, and a quarter of the screen if it needs that much.
        let for_both = height.saturating_sub(lines.len() + bottom.len() + 1);
        bottom.extend(self.queue(for_both.saturating_sub(rows.len()).max(height / 4)));

        let shown = height.saturating_sub(lines.len() + bottom.len() + 1).min(rows.len());
        *scroll = (*scroll).min(rows.len() - shown);
        lines.extend(rows[*scroll..][..shown].iter().map(|row| match row {
            Row::Resource(resource) => self.resource(resource),
            Row::Strip(devices) => self.with_strip(self.line(), devices),
            Row::Device(resource, device) => self.device(resource, device),
        }));
        if rows.is_empty() {
            lines.push(
                self.text(
                    "There are no devices. Start a plugin with `nodeplug install` or `share`.",
                    plain(),
                ),
            );
        }
        lines.extend(bottom);
        if let Some(height) = self.size.rows {
            lines.resize_with(height.saturating_sub(1), || self.line());
            let is_device = |row: &&Row| matches!(row, Row::Device(..));
            let [above, below] =
                [&rows[..*scroll], &rows[*scroll + shown..]].map(|it| it.iter().filter(is_device).count());
            lines.push(self.footer(above, below, error));
        }
        lines
    }

    fn rows(&self) -> Vec<Row<'a>> {
        let mut rows = Vec::new();
        for resource in &self.snapshot.resources {
            rows.push(Row::Resource(resource));
            if resource.devices.len() > self.title_of(resource).room {
                rows.extend(resource.devices.chunks(self.size.columns.max(1)).map(Row::Strip));
            }
            rows.extend(resource.devices.iter().map(|device| Row::Device(resource, device)));
        }
        rows
    }

    fn line(&self) -> Line {
        Line { spans: Vec::new(), room: self.size.columns }
    }

    fn text(&self, text: impl ToString, style: ContentStyle) -> Line {
        let mut line = self.line();
        line.add(text, style);
        line
    }

    fn summary(&self) -> Line {
        let Snapshot { resources, queue, now, .. } = self.snapshot;
        let devices = || resources.iter().flat_map(|resource| &resource.devices);
        let held = devices().filter(|device| is_held(device)).count();
        let free = resources.iter().map(|resource| resource.free).sum::<usize>();
        let mut line = self.text("nodeplug", plain().bold());
        line.add(format!("  {}  {held} held, {free} free", now.local("%H:%M:%S")), plain());
        match devices().count().saturating_sub(held + free) {
            0 => {}
            count => {
                line.add(", ", plain());
                line.add(format!("{count} unavailable"), trouble());
            }
        }
        line.add(format!("  {} waiting", queue.len()), plain());
        line
    }

    fn timeline_width(&self) -> usize {
        let used = self.id_width + self.name_width + self.user_width + 2 * TIME_COLUMNS;
        Some(self.size.columns.saturating_sub(used).min(LONGEST_TIMELINE))
            .filter(|it| *it >= SHORTEST_TIMELINE)
            .unwrap_or(0)
    }

    fn device_heading(&self) -> Line {
        let mut line = self.line();
        let widths = [self.id_width, self.name_width, self.user_width, TIME_COLUMNS, TIME_COLUMNS];
        for (title, width) in ["DEVICE", "GRANT", "USER", "HELD", "LEFT"].into_iter().zip(widths) {
            line.cell(title, width, heading());
        }
        if let width @ 1.. = self.timeline_width() {
            let half = width / 2;
            let middle = if width >= 2 * SHORTEST_TIMELINE { "-12h" } else { "" };
            line.add(
                format!("{:half$}{middle:rest$}now", "-24h", rest = width - half - "now".len()),
                heading(),
            );
        }
        line.add(" ".repeat(line.room), heading());
        line
    }

    fn resource(&self, resource: &ResourceView) -> Line {
        let title = self.title_of(resource);
        let has_strip = (2..=title.room).contains(&resource.devices.len());
        if has_strip { self.with_strip(title, &resource.devices) } else { title }
    }

    fn title_of(&self, resource: &ResourceView) -> Line {
        let mut line = self.text(&resource.name, plain().bold());
        match resource.active {
            true => line.add(format!("  {} of {} free  ", resource.free, resource.capacity), plain()),
            false => line.add("  no plugin serves it  ", trouble()),
        }
        line
    }

    /// A strip has a character for each device, so that all are in sight even if their rows are not.
    fn with_strip(&self, mut line: Line, devices: &[DeviceView]) -> Line {
        for device in devices {
            self.add_mark(&mut line, device);
        }
        line
    }

    fn add_mark(&self, line: &mut Line, device: &DeviceView) {
        match (self.grant_of(device), trouble_of(device)) {
            (Some(grant), _) => self.add_badge(line, &grant.user),
            (None, Some(_)) => line.add('!', trouble()),
            (None, None) if is_held(device) => line.add('#', plain()),
            (None, None) => line.add(FREE, faint()),
        }
    }

    fn add_badge(&self, line: &mut Line, user: &str) {
        let (letter, color) = self.badges.of(user);
        line.add(letter, plain().with(color));
    }

    fn grant_of(&self, device: &DeviceView) -> Option<&'a GrantView> {
        self.grants.get(device.grant.as_deref()?).copied()
    }

    fn device(&self, resource: &ResourceView, device: &DeviceView) -> Line {
        let now = self.snapshot.now;
        let problem = trouble_of(device);
        let whole = self.name_width + self.user_width + 2 * TIME_COLUMNS;
        let mut line = self.line();
        line.cell(&device.id, self.id_width, if problem.is_some() { trouble() } else { plain() });
        match (self.grant_of(device), &problem, &device.claim) {
            (Some(grant), ..) => {
                let left = match grant.until {
                    _ if grant.state == GrantState::Releasing => "ending".to_owned(),
                    Some(until) => in_two_units(until.since(now)),
                    None => "-".to_owned(),
                };
                let mark = if problem.is_some() { "! " } else { "" };
                line.cell(&format!("{mark}{}", grant.name), self.name_width, plain());
                line.cell(&grant.user, self.user_width, plain().with(self.badges.of(&grant.user).1));
                line.cell(&in_two_units(now.since(grant.since)), TIME_COLUMNS, plain());
                line.cell(&left, TIME_COLUMNS, plain());
            }
            (None, Some(problem), _) => line.cell(problem, whole, trouble()),
            (None, None, Some(claim)) => line.cell(&format!("claim {claim}"), whole, plain()),
            (None, None, None) => line.cell("free", whole, faint()),
        }
        for user in self.timelines.of(&resource.name, &device.id, self.timeline_width()) {
            match user {
                Some(user) => self.add_badge(&mut line, user),
                None => line.add(FREE, faint()),
            }
        }
        line
    }

    /// Says which user each letter stands for, in two lines at most.
    fn legend(&self) -> Vec<Line> {
        let mut lines: Vec<Line> = Vec::new();
        for user in self.badges.0.keys() {
            if lines.last().is_none_or(|line| line.room < user.len() + 2) {
                lines.push(self.line());
            }
            if let Some(line) = lines.last_mut() {
                self.add_badge(line, user);
                line.add(format!("={user}  "), faint());
            }
        }
        lines.truncate(self.size.rows.map_or(usize::MAX, |_| 2));
        lines
    }

    /// It takes up to `height` lines.
    fn queue(&self, height: usize) -> Vec<Line> {
        let Snapshot { queue, now, .. } = self.snapshot;
        if queue.is_empty() {
            return vec![self.line(), self.text("Nobody waits.", faint())];
        }
        let cells_of = |request: &GrantView| {
            [
                request.position.map(|position| position.to_string()).unwrap_or_default(),
                request.name.clone(),
                request.user.clone(),
                Some(time_asked(request)).filter(|time| !time.is_empty()).unwrap_or("-".to_owned()),
                in_two_units(now.since(request.since)),
                request
                    .expected_start
                    .map_or("-".to_owned(), |start| format!("in {}", in_two_units(start.since(*now)))),
                Vec::from_iter(wants(request)).join(", "),
            ]
        };
        let room = height.saturating_sub(2).max(2);
        let shown = if queue.len() > room { room - 1 } else { queue.len() };
        let rows = Vec::from_iter(queue[..shown].iter().map(cells_of));
        let widest =
            |column: usize| rows.iter().map(|row| row[column].chars().count() + GAP).max().unwrap_or(0);
        let columns = self.size.columns;
        let widths = [
            4,
            widest(1).min(columns / 4).max(9),
            widest(2).min(columns / 8).max(7),
            TIME_COLUMNS,
            TIME_COLUMNS,
            10,
        ];
        let line_of = |cells: [&str; 7], style| {
            let mut line = self.line();
            cells.iter().zip(widths).for_each(|(cell, width)| line.cell(cell, width, style));
            line.cell(cells[6], line.room + 1, style);
            line
        };
        let mut lines = vec![
            self.line(),
            line_of(["#", "WAITING", "USER", "TIME", "WAITED", "STARTS", "REQUEST"], heading()),
        ];
        lines.extend(rows.iter().map(|row| line_of(row.each_ref().map(String::as_str), plain())));
        if shown < queue.len() {
            lines.push(
                self.text(
                    format!("and {} more; `nodeplug get queue` lists all", queue.len() - shown),
                    faint(),
                ),
            );
        }
        lines
    }

    fn footer(&self, above: usize, below: usize, error: Option<&str>) -> Line {
        match error {
            Some(error) => self.text(format!("This is out of date: {error}"), trouble()),
            None if above + below == 0 => self.text("q quits", faint()),
            None => self
                .text(format!("q quits; the arrows scroll: {above} devices above, {below} below"), faint()),
        }
    }
}

fn is_held(device: &DeviceView) -> bool {
    device.grant.is_some() || device.claim.is_some()
}

/// Why the device is not handed out.
fn trouble_of(device: &DeviceView) -> Option<String> {
    match (&device.cordon, device.outsiders.first()) {
        (Some(cordon), _) if cordon.reason.is_empty() => Some("cordoned".to_owned()),
        (Some(cordon), _) => Some(format!("cordoned: {}", cordon.reason)),
        (None, Some(it)) => Some(format!("no grant: {} {} of {}", it.name, it.pid, it.user)),
        (None, None) if !device.healthy => Some("unhealthy".to_owned()),
        (None, None) => {
            device.taints.iter().any(|taint| taint.effect != "None").then(|| "tainted".to_owned())
        }
    }
}

fn plain() -> ContentStyle {
    ContentStyle::new()
}

fn heading() -> ContentStyle {
    plain().reverse()
}

fn faint() -> ContentStyle {
    plain().dim()
}

fn trouble() -> ContentStyle {
    plain().with(Color::Red)
}
