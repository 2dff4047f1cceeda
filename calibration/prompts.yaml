# What the bundled corpus is written from. Each form is filled in with each topic of its section in turn.
# `raw` sections are continued as plain text; the others are answered through the chat template.
encyclopedia:
  raw: true
  forms:
    - "{}\n\nOverview\n\n"
    - "{}\n\nHistory\n\nThe earliest"
    - "{}: an encyclopedia article\n\n"
    - "Chapter 4. {}\n\nIn"
  topics: [The Hanseatic League, Plate tectonics, The Suez Canal, Ella Fitzgerald, The Battle of Lepanto, Octopus cognition,
    The Mali Empire, Steam locomotives in Britain, The 1966 World Cup, Gothic cathedrals, Insulin, The Apollo 12 mission,
    Akira Kurosawa, The Danube, Atlantic hurricanes, The Meiji Restoration, Chess openings, Emily Dickinson, The gold standard,
    Coral reefs, The Panama Railway, Ada Lovelace, Byzantine mosaics, The Tour de France, Radar in the Second World War,
    The Inca road system, Arcade games of the 1980s, The Supreme Court of Canada, Peregrine falcons, The Rosetta Stone,
    Bossa nova, The city of Lagos, Neutron stars, The Irish potato famine, Ocean liners, Buddhism in Sri Lanka,
    Television sitcoms, The Erie Canal, Lichens, The Ottoman navy, Test cricket, Marie Tharp, The Dust Bowl, Saffron]
news and stories:
  raw: true
  forms: ["{}"]
  topics:
    - "The city council voted 7 to 2 on Tuesday night to"
    - "Shares of the shipping company fell 11 percent after"
    - "With four minutes left and the score tied, the visitors"
    - "\"You said the key would be under the mat,\" she whispered."
    - "The lighthouse had been dark for nineteen years when"
    - "Abstract. We study the effect of sleep restriction on"
    - "Album review: The band's third record, released in March,"
    - "TERMS OF SERVICE\n\n1. Definitions. In this agreement,"
    - "Day 6 of our walk along the coast. We woke to"
    - "INT. NIGHT TRAIN, DINING CAR\n\nA CONDUCTOR"
    - "Minutes of the annual meeting of the allotment society\n\nPresent:"
    - "Forum post: My sourdough keeps collapsing. I have tried"
    - "A 54-year-old patient presented with a three-week history of"
    - "Dear Aunt Rosa,\n\nYou will not believe what"
    - "Interviewer: How did you start restoring clocks?\n"
    - "The election of 1912 was unusual because"
source files:
  raw: true
  forms: ["{}"]
  topics:
    - "\"\"\"A least-recently-used cache with expiry.\"\"\"\n\nimport time\n\n\nclass"
    - "import csv\nimport sys\nfrom collections import defaultdict\n\n\ndef"
    - "class Tokenizer:\n    \"\"\"Split arithmetic expressions into tokens.\"\"\"\n\n    def __init__(self, text):\n"
    - "import unittest\n\nfrom inventory import Warehouse\n\n\nclass TestWarehouse(unittest.TestCase):\n"
    - "# Read and write BMP image headers.\nimport struct\n\n"
    - "class RetryingClient:\n    def __init__(self, session, attempts=3):\n        self._session = session\n"
    - "import logging\nimport os\nimport shutil\n\nlog = logging.getLogger(__name__)\n\n\ndef rotate_backups("
    - "import numpy as np\n\n\ndef kalman_update("
    - "#include <stdio.h>\n#include <stdlib.h>\n\n/* A ring buffer of bytes. */\ntypedef struct"
    - "// Debounced search box\nimport React, { useEffect, useState } from 'react';\n\n"
    - "package queue\n\nimport \"sync\"\n\n// Worker"
    - "use std::collections::HashMap;\n\n/// A trie of words.\npub struct"
    - "public class BankAccount {\n    private final String owner;\n"
    - "-- Schema for a lending library\nCREATE TABLE"
    - "#!/bin/bash\n# Compress logs that are older than a week.\nset -e\n"
    - "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n"
    - "\\section{Proof of the main theorem}\n\nLet $f$"
    - "# Installation\n\nTo build the library from source,"
explanations:
  forms: ["Explain {} to a beginner.", "What do people often get wrong about {}?", "Give me a detailed account of {}.",
    "{}: what should I know? Use a numbered list."]
  topics: [compound interest, how vaccines work, public-key cryptography, the causes of inflation, tides, stoicism,
    jury trials, heat pumps, natural selection, musical keys, the Cold War, database indexes, crop rotation, jet lag,
    copyright, noise-cancelling headphones, proportional representation, fermentation]
tasks:
  forms: ["{}"]
  topics:
    - "Write a polite email asking my landlord to repair a leaking boiler."
    - "Plan three days in Lisbon for a family with two small children."
    - "Write a poem about an abandoned orchard."
    - "Give me a recipe for lentil soup that serves six."
    - "Rewrite this more formally: hey, can't make it tmrw, car broke down again lol. maybe thurs?"
    - "Is this review positive or negative, and why? 'The zip broke in a week, but the refund came fast.'"
    - "Make a Markdown table that compares four kinds of renewable energy."
    - "I keep putting off my thesis and feel awful about it. Any advice?"
    - "Suggest ten names for a bicycle repair shop, each with a slogan."
    - "Summarize: The bridge closed on 3 May after inspectors found cracks in two piers. Repairs will cost 4.2 million and take until autumn. Buses are being diverted."
    - "Correct the grammar and explain each change: Me and him has went to the store yesterday but it was close."
    - "Write a short story in which a robot learns to keep bees."
    - "Draft a job advertisement for a night-shift nurse."
    - "Argue for and against a four-day working week."
    - "Extract the people, places and dates as JSON: Ines met Tomas in Porto on 9 June 2019 and flew to Oslo two days later."
    - "Write five quiz questions on the solar system, with answers."
    - "Design a four-week running plan for someone who has never run."
    - "Write a product description for a stainless steel kettle, then a one-line social media post."
programming:
  forms: ["Write a Python function that {}, and explain it.", "In JavaScript, write code that {}.",
    "Write well-commented Python, with tests, that {}."]
  topics: [merges overlapping intervals, finds duplicate files in a folder, converts Roman numerals,
    finds the shortest path in a weighted graph, parses a web server log, checks that brackets are balanced,
    limits the rate of requests, flattens nested JSON, solves a sudoku, computes a moving average]
mathematics:
  forms: ["{} Show each step."]
  topics:
    - "A baker sells 48 rolls at $0.75 and 19 loaves at $3.20. Flour cost her $27. What is her profit?"
    - "Solve 3x^2 - 14x + 8 = 0."
    - "Two trains 315 km apart approach each other at 80 and 95 km/h. When do they meet?"
    - "What is the probability of exactly two sixes in five rolls of a die?"
    - "Differentiate x^3 ln(x) and find its minimum."
    - "Prove that the square root of 3 is irrational."
    - "A coat costs 136 euros after a 15% discount. What was its price?"
    - "Find the eigenvalues of [[4, 1], [2, 3]]."
    - "A tank holds 2,400 litres. One pipe adds 35 a minute and a leak loses 5. How long does it take to fill?"
    - "A ball is thrown upward at 18 m/s. How high does it go?"
    - "Sam is three times as old as Kit. In 8 years he will be twice as old. How old are they?"
    - "How many grams of water form when 12 g of hydrogen burn?"
tool calls:
  forms:
    - "You can call get_weather(city, unit), search_flights(origin, destination, date) and add_event(title, start, minutes). Reply with a JSON list of calls, each with name and arguments. Request: {}"
  topics: [Tell me if it will rain in Nairobi or Kampala today., Get me from Lima to Quito on 4 April and put it in my calendar.,
    Book 45 minutes for the dentist on Friday at nine and an hour for lunch at one.,
    Get the weather in Tromso in Celsius and flights there from Bergen tomorrow.]
languages:
  raw: true
  forms: ["{}"]
  topics:
    - "La historia del cultivo del olivo en Andalucía comienza"
    - "Pour préparer une tarte aux pommes, il faut d'abord"
    - "Die Geschichte der Eisenbahn in Deutschland begann"
    - "Il Rinascimento fu un periodo in cui"
    - "A floresta amazônica é importante porque"
    - "Москва является столицей России и"
    - "长城是中国古代的"
    - "日本の四季について説明します。春は"
    - "Nederland ligt voor een groot deel onder"
    - "English: The library opens at nine and closes at six.\nFrench:"
