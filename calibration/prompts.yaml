# What `quantkit calibrate` asks a model. A section's forms are filled in with its topics in turn.
# `raw` ones are continued as plain text, and `long` ones past any end of text. Only the held-out text uses `held_out`.
encyclopedia:
  raw: true
  forms:
  - "{}\n\nOverview\n\n"
  - "{}\n\nHistory\n\nThe earliest"
  - "{}: an encyclopedia article\n\n"
  - "Chapter 4. {}\n\nIn"
  topics: [The Hanseatic League, Plate tectonics, The Suez Canal, Ella Fitzgerald, The Battle of Lepanto, Octopus cognition,
    The Mali Empire, The 1966 World Cup, Gothic cathedrals, Insulin, The Apollo 12 mission, Akira Kurosawa, The Danube,
    Atlantic hurricanes, Chess openings, Emily Dickinson, The gold standard, Coral reefs, The Panama Railway, Ada Lovelace,
    Byzantine mosaics, Radar in the Second World War, The Inca road system, Arcade games of the 1980s, The Supreme Court
      of Canada, Peregrine falcons, The Rosetta Stone, Bossa nova, Neutron stars, The Irish potato famine, Ocean liners,
    Buddhism in Sri Lanka, Television sitcoms, The Erie Canal, Lichens, Test cricket, Marie Tharp, The Dust Bowl, Saffron]
  held_out: [Steam locomotives in Britain, The Meiji Restoration, The Tour de France, The city of Lagos, The Ottoman navy]
news and stories:
  raw: true
  forms: ['{}']
  topics:
  - The city council voted 7 to 2 on Tuesday night to
  - Shares of the shipping company fell 11 percent after
  - With four minutes left and the score tied, the visitors
  - The lighthouse had been dark for nineteen years when
  - Abstract. We study the effect of sleep restriction on
  - 'Album review: The band''s third record, released in March,'
  - "TERMS OF SERVICE\n\n1. Definitions. In this agreement,"
  - Day 6 of our walk along the coast. We woke to
  - "INT. NIGHT TRAIN, DINING CAR\n\nA CONDUCTOR"
  - "Minutes of the annual meeting of the allotment society\n\nPresent:"
  - A 54-year-old patient presented with a three-week history of
  - "Dear Aunt Rosa,\n\nYou will not believe what"
  - "Interviewer: How did you start restoring clocks?\n"
  - The election of 1912 was unusual because
  held_out: ['"You said the key would be under the mat," she whispered.', 'Forum post: My sourdough keeps collapsing.
      I have tried']
source files:
  raw: true
  forms: ['{}']
  topics:
  - "\"\"\"A least-recently-used cache with expiry.\"\"\"\n\nimport time\n\n\nclass"
  - "import csv\nimport sys\nfrom collections import defaultdict\n\n\ndef"
  - "class Tokenizer:\n    \"\"\"Split arithmetic expressions into tokens.\"\"\"\n\n    def __init__(self, text):\n"
  - "# Read and write BMP image headers.\nimport struct\n\n"
  - "class RetryingClient:\n    def __init__(self, session, attempts=3):\n        self._session = session\n"
  - "import logging\nimport os\nimport shutil\n\nlog = logging.getLogger(__name__)\n\n\ndef rotate_backups("
  - "import numpy as np\n\n\ndef kalman_update("
  - "#include <stdio.h>\n#include <stdlib.h>\n\n/* A ring buffer of bytes. */\ntypedef struct"
  - "// Debounced search box\nimport React, { useEffect, useState } from 'react';\n\n"
  - "package queue\n\nimport \"sync\"\n\n// Worker"
  - "public class BankAccount {\n    private final String owner;\n"
  - "-- Schema for a lending library\nCREATE TABLE"
  - "#!/bin/bash\n# Compress logs that are older than a week.\nset -e\n"
  - "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n"
  - "\\section{Proof of the main theorem}\n\nLet $f$"
  - "# Installation\n\nTo build the library from source,"
  - "\"\"\"Parse and write INI-style configuration files.\"\"\"\n\nimport io\nimport re\n\n__all__ = ["
  - "class Matrix:\n    \"\"\"A dense matrix of floats.\"\"\"\n\n    def __init__(self, rows):\n        if not rows:\n\
    \            raise"
  - "    def _read_chunk(self, size):\n        \"\"\"Return up to size bytes, or b\"\" at the end of the stream.\"\"\"\
    \n"
  - "def format_table(rows, headers=None, width=80):\n    # Work out how wide each column must be.\n"
  held_out:
  - "import unittest\n\nfrom inventory import Warehouse\n\n\nclass TestWarehouse(unittest.TestCase):\n"
  - "use std::collections::HashMap;\n\n/// A trie of words.\npub struct"
explanations:
  forms: ['Explain {} to a beginner.', 'What do people often get wrong about {}?', 'Give me a detailed account of {}.',
    '{}: what should I know? Use a numbered list.']
  topics: [compound interest, public-key cryptography, the causes of inflation, tides, stoicism, jury trials, heat pumps,
    natural selection, the Cold War, database indexes, crop rotation, jet lag, copyright, noise-cancelling headphones,
    proportional representation]
  held_out: [how vaccines work, musical keys, fermentation]
tasks:
  forms: ['{}']
  topics: [Write a polite email asking my landlord to repair a leaking boiler., Plan three days in Lisbon for a family
      with two small children., Write a poem about an abandoned orchard., Give me a recipe for lentil soup that serves
      six., 'Rewrite this more formally: hey, can''t make it tmrw, car broke down again lol. maybe thurs?', 'Is this review
      positive or negative, and why? ''The zip broke in a week, but the refund came fast.''', Make a Markdown table that
      compares four kinds of renewable energy., 'Suggest ten names for a bicycle repair shop, each with a slogan.', 'Summarize:
      The bridge closed on 3 May after inspectors found cracks in two piers. Repairs will cost 4.2 million and take until
      autumn. Buses are being diverted.', 'Correct the grammar and explain each change: Me and him has went to the store
      yesterday but it was close.', Write a short story in which a robot learns to keep bees., Draft a job advertisement
      for a night-shift nurse., Argue for and against a four-day working week., 'Extract the people, places and dates
      as JSON: Ines met Tomas in Porto on 9 June 2019 and flew to Oslo two days later.', Design a four-week running plan
      for someone who has never run., 'Write a product description for a stainless steel kettle, then a one-line social
      media post.']
  held_out: ['I keep putting off my thesis and feel awful about it. Any advice?', 'Write five quiz questions on the solar
      system, with answers.']
programming:
  forms: ['Write a Python function that {}, and explain it.', 'In JavaScript, write code that {}.', 'Write well-commented
      Python, with tests, that {}.']
  topics: [merges overlapping intervals, finds duplicate files in a folder, converts Roman numerals, finds the shortest
      path in a weighted graph, parses a web server log, limits the rate of requests, flattens nested JSON, solves a sudoku,
    computes a moving average]
  held_out: [checks that brackets are balanced]
mathematics:
  forms: ['{} Show each step.']
  topics: ['A baker sells 48 rolls at $0.75 and 19 loaves at $3.20. Flour cost her $27. What is her profit?', Solve 3x^2
      - 14x + 8 = 0., 'Two trains 315 km apart approach each other at 80 and 95 km/h. When do they meet?', Differentiate
      x^3 ln(x) and find its minimum., Prove that the square root of 3 is irrational., 'A coat costs 136 euros after a
      15% discount. What was its price?', 'Find the eigenvalues of [[4, 1], [2, 3]].', 'A tank holds 2,400 litres. One
      pipe adds 35 a minute and a leak loses 5. How long does it take to fill?', 'A ball is thrown upward at 18 m/s. How
      high does it go?', 'Sam is three times as old as Kit. In 8 years he will be twice as old. How old are they?']
  held_out: ['What is the probability of exactly two sixes in five rolls of a die?', 'How many grams of water form when
      12 g of hydrogen burn?']
tool calls:
  forms: ['{}']
  topics: [Tell me if it will rain in Nairobi or Kampala today., Get me from Lima to Quito on 4 April and put it in my
      calendar., Book 45 minutes for the dentist on Friday at nine and an hour for lunch at one., Get the weather in Tromso
      in Celsius and flights there from Bergen tomorrow., 'How cold is it in Winnipeg, in Fahrenheit?', Find me a flight
      from Accra to Lisbon on 12 November., 'Put a two-hour choir rehearsal in for Tuesday at 19:00.', 'Should I pack
      an umbrella for Hanoi?']
  held_out: []
  functions:
  - name: get_weather
    description: The forecast for a city.
    parameters:
      type: object
      properties:
        city: {type: string}
        unit: {type: string}
      required: [city, unit]
  - name: search_flights
    description: Flights on one day.
    parameters:
      type: object
      properties:
        origin: {type: string}
        destination: {type: string}
        date: {type: string}
      required: [origin, destination, date]
  - name: add_event
    description: Add to the calendar.
    parameters:
      type: object
      properties:
        title: {type: string}
        start: {type: string}
        minutes: {type: integer}
      required: [title, start, minutes]
languages:
  raw: true
  forms: ['{}']
  topics:
  - La historia del cultivo del olivo en Andalucía comienza
  - Pour préparer une tarte aux pommes, il faut d'abord
  - Die Geschichte der Eisenbahn in Deutschland begann
  - A floresta amazônica é importante porque
  - Москва является столицей России и
  - 长城是中国古代的
  - 日本の四季について説明します。春は
  - Nederland ligt voor een groot deel onder
  - "English: The library opens at nine and closes at six.\nFrench:"
  held_out: [Il Rinascimento fu un periodo in cui]
tool calls at work:
  forms: ['{}']
  functions:
  - name: run_query
    description: Run SQL on the sales database.
    parameters:
      type: object
      properties:
        sql: {type: string}
      required: [sql]
  - name: read_file
    description: Return a file's text.
    parameters:
      type: object
      properties:
        path: {type: string}
      required: [path]
  - name: send_email
    description: Send a message.
    parameters:
      type: object
      properties:
        to: {type: string}
        subject: {type: string}
        body: {type: string}
      required: [to, subject, body]
  topics: ['How many orders were placed last March?', Show me what is in config/settings.toml., Email billing@example.com
      to ask for a copy of invoice 2291., 'Which five products sold best this year?', 'Tell support@example.org that the
      login page is down, and since when.', List the customers who have never ordered anything.]
  held_out: []
questions in other languages:
  forms: ['{}']
  topics: ['¿Por qué cambian las estaciones del año? Responde en español.', Explique-moi en français comment fonctionne
      un vélo., 'Wie backt man Roggenbrot? Antworte auf Deutsch.', Descrivi in italiano un viaggio a Napoli., Escreva
      em português uma carta para um amigo que mudou de cidade., 'Расскажи по-русски, зачем нужен сон.', 请用中文介绍一下茶的种类。,
    'Translate into French, German and Spanish: The train was late, so we missed the start of the concert.']
  held_out: []
long documents:
  raw: true
  long: true
  forms: ['{}']
  topics:
  - "A Practical Handbook of Beekeeping\n\nContents\n1. The colony\n2. The hive\n3. The year's work\n4. Pests and diseases\n\
    5. Honey\n\nChapter 1. The colony\n\n"
  - "The Salt Road\n\nChapter One\n\nOn the morning that the ferry failed to come,"
  - "\"\"\"A small key-value database with a write-ahead log, transactions and compaction.\"\"\"\n\nimport json\nimport\
    \ os\nimport threading\n\n\nclass"
  held_out: []
