//! Remembers what each selector has said about each device, so that it runs only once on it.

use roaring::RoaringBitmap;

use super::inventory::Inventory;
use crate::base::error::Invalid;
use crate::dra::allocation::cache::Cache;
use crate::dra::allocation::selector::{Selector, Subject};

/// The steps that all selectors together may take for one allocation. A remembered verdict takes none. Every other
/// request waits meanwhile, so the allowance grows only with the number of evaluations.
const BASE_STEPS: usize = 500_000;
const STEPS_PER_EVALUATION: usize = 1_000;
const MAX_STEPS: usize = 20_000_000;

#[derive(Default)]
pub struct Verdicts {
    by_expression: Cache<String, Known>,
    /// The steps that selectors have taken since [`Self::restart_count`].
    steps: usize,
    evaluations: usize,
}

/// A device on which the selector fails is in neither set.
struct Known {
    selector: Result<Selector, Invalid>,
    selected: RoaringBitmap,
    rejected: RoaringBitmap,
}

impl Verdicts {
    pub fn restart_count(&mut self) {
        self.steps = 0;
        self.evaluations = 0;
    }

    /// From then on selectors fail without being run, so nothing that was concluded from them can be trusted.
    pub fn is_out_of_steps(&self) -> bool {
        self.steps > MAX_STEPS.min(BASE_STEPS + self.evaluations * STEPS_PER_EVALUATION)
    }

    /// The text of an error completes a sentence that begins with "the selector".
    pub fn compile(&mut self, expression: &str) -> Result<(), Invalid> {
        self.known(expression).selector.as_ref().map(drop).map_err(Invalid::clone)
    }

    /// The devices that the selector is known to reject.
    pub fn rejected(&mut self, expression: &str) -> &RoaringBitmap {
        &self.known(expression).rejected
    }

    pub fn selects(&mut self, expression: &str, number: u32, inventory: &Inventory) -> Result<bool, Invalid> {
        let is_out_of_steps = self.is_out_of_steps();
        let Known { selector, selected, rejected } =
            self.by_expression.get_or_make(expression, || Known::of(expression));
        if selected.contains(number) || rejected.contains(number) {
            return Ok(selected.contains(number));
        }
        if is_out_of_steps {
            return Err(Invalid("the selectors have taken too many steps".to_owned()));
        }
        let selector = selector.as_ref().map_err(Invalid::clone)?;
        let device = &inventory.entry(number).device;
        self.evaluations += 1;
        let verdict =
            selector.matches_counting(Subject::Device(&device.id, &device.published()), &mut self.steps)?;
        if verdict { selected } else { rejected }.insert(number);
        Ok(verdict)
    }

    /// Whether the name of the driver is enough for the selector to reject a device.
    pub fn rejects_driver(&mut self, expression: &str, driver: &str) -> bool {
        let selector = &self.known(expression).selector;
        selector.as_ref().is_ok_and(|selector| selector.matches(Subject::AnyOf(driver)) == Ok(false))
    }

    /// Carries the verdicts over to a new inventory. `numbers` is the result of [`Inventory::numbers_in`].
    pub fn renumber(&mut self, numbers: &[Option<u32>]) {
        for known in self.by_expression.values_mut() {
            for devices in [&mut known.selected, &mut known.rejected] {
                *devices = devices.iter().filter_map(|old| numbers[old as usize]).collect();
            }
        }
    }

    fn known(&mut self, expression: &str) -> &mut Known {
        self.by_expression.get_or_make(expression, || Known::of(expression))
    }
}

impl Known {
    fn of(expression: &str) -> Self {
        Self {
            selector: Selector::compile(expression),
            selected: RoaringBitmap::new(),
            rejected: RoaringBitmap::new(),
        }
    }
}
